"""Pickles of arrays and plain containers, read without running any code that they name."""

import codecs
import pickle
from collections import OrderedDict
from typing import IO, Any

import numpy as np

from ppcomo.utils.errors import UserError


def _array(shape: Any, dtype: Any, buffer: Any, order: str = "C") -> np.ndarray:
    # Unlike the constructor that a pickle names, frombuffer refuses arrays of object pointers.
    return np.frombuffer(buffer, dtype).reshape(shape, order="F" if order == "F" else "C")


_NUMPY_MODULES = ("numpy.core", "numpy._core")
_ALLOWED: dict[tuple[str, str], Any] = {
    ("collections", "OrderedDict"): OrderedDict,
    ("builtins", "tuple"): tuple,
    ("__builtin__", "tuple"): tuple,
    ("_codecs", "encode"): lambda text, _: codecs.encode(text, "latin1"),
    ("numpy", "dtype"): np.dtype,
    ("numpy", "ndarray"): _array,
}
for _numpy in _NUMPY_MODULES:
    _ALLOWED[f"{_numpy}.multiarray", "_reconstruct"] = lambda *_: np.empty(0)
    _ALLOWED[f"{_numpy}.multiarray", "scalar"] = lambda dtype, data: _array((), dtype, data)[()]
    _ALLOWED[f"{_numpy}.numeric", "_frombuffer"] = lambda data, dtype, shape, order: _array(
        shape, dtype, data, order
    )


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ALLOWED:
            raise UserError(f"it names {module}.{name}; only arrays and plain containers are read")
        return _ALLOWED[module, name]


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # numpy 2's own pickles name a module that numpy 1.24, which PaddleClas pins, lacks.
        if isinstance(value, np.ndarray):
            data = pickle.PickleBuffer(np.require(value, requirements=["C", "W"]).data)
            return np.ndarray, (value.shape, value.dtype.str, data)
        return NotImplemented


def load(file: IO[bytes], name: object) -> Any:
    """The next pickle in `file`. Python 2's strings, as CIFAR has them, become `str`."""
    try:
        return _Unpickler(file, encoding="latin1").load()
    except UserError as error:
        raise UserError(f"{name} is refused: {error}") from None
    except OSError:
        raise
    except Exception as error:  # A damaged pickle can raise anything.
        raise UserError(f"{name} is damaged, cut short or not a pickle ({error})") from None


def dump(value: Any, file: IO[bytes]) -> None:
    _Pickler(file, protocol=5).dump(value)
