"""Notices a `forward` that tests the batch size, as in `if x.shape[0] > 16`.

No operation shows that, and no few trial batches would. So the first number of a shape is handed
out as an `int` that reports its use. Passing it to Paddle, or a multiple of it, is no such use.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partialmethod
from traceback import walk_stack
from typing import Any

from paddle import Tensor

from ppcomo.graph.interception import is_intercepting

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "divmod", "pow", "and", "rshift")
_USES = ("eq", "ne", "lt", "le", "gt", "ge", "bool", "hash", "int", "float", "neg", *_ARITHMETIC)
_lock = threading.RLock()


@contextmanager
def watching_batch_size(
    has_batch: Callable[[Tensor], bool], report: Callable[[], None]
) -> Iterator[None]:
    class BatchSize(int):
        def use(self, name: str, *other: Any) -> Any:
            result = getattr(int, name)(self, *other)
            if name in ("__mul__", "__rmul__") and result is not NotImplemented:
                return BatchSize(result)
            compares_shapes = name in ("__eq__", "__ne__") and isinstance(other[0], BatchSize)
            if is_intercepting() and not compares_shapes and not _asked_by_paddle():
                report()
            return result

    for name in (*_USES, *(f"r{it}" for it in _ARITHMETIC)):
        setattr(BatchSize, f"__{name}__", partialmethod(BatchSize.use, f"__{name}__"))

    def shape(tensor: Tensor) -> list[int]:
        sizes = original.__get__(tensor)
        if sizes and is_intercepting() and has_batch(tensor):
            sizes[0] = BatchSize(sizes[0])
            if sys._getframe(1).f_code.co_name == "_len_" and not _asked_by_paddle():
                report()  # That is Paddle's `__len__`, and `len` makes a plain `int` of it.
        return sizes

    with _lock:
        original = vars(Tensor)["shape"]
        Tensor.shape = property(shape)
        try:
            yield
        finally:
            Tensor.shape = original


def _asked_by_paddle() -> bool:
    """Paddle checks shapes too. `len(x)` and `x.size` count for whoever wrote them."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_stack(sys._getframe()))
    between = __name__, "functools", "numpy", "paddle.base.dygraph.math_op_patch"
    return next(it for it in modules if not it.startswith(between)).startswith("paddle.")
