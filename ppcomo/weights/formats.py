"""Reading and writing .pdparams, .pt/.pth and .safetensors. No file's content is ever run."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ppcomo.utils import pickles
from ppcomo.utils.errors import UserError, suggest
from ppcomo.utils.files import write_whole
from ppcomo.utils.frameworks import require
from ppcomo.weights.layout import Arrays, ComoLayers, to_array, to_torch_layout
from ppcomo.weights.record import Record

_WRAPPERS = ("state_dict", "model_state_dict", "model", "net")
_PREFIXES = ("module.", "_orig_mod.", "_layers.")


@dataclass(frozen=True)
class WeightsFile:
    path: Path
    arrays: Arrays
    record: Record
    torch_layout: bool


def write_pickle(path: Path, content: Mapping[str, Any], record: Record) -> None:
    """The record follows the pickle, where `paddle.load` doesn't look."""
    with write_whole(path) as file:
        pickles.dump(content, file)
        file.write(record.model_dump_json().encode())


def read_pickle(path: Path) -> tuple[Any, Record]:
    with path.open("rb") as file:
        return pickles.load(file, path), Record.parse(file.read(), path)


def _read_torch(path: Path) -> tuple[Any, Record]:
    require("torch")
    import torch

    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged file can raise anything.
        if "GLOBAL" in str(error):
            raise UserError(
                f"{path} is refused: it holds objects other than tensors and plain containers. "
                "Save the model's state_dict() alone."
            ) from None
        raise UserError(f"{path} is damaged, cut short or not a PyTorch file") from None
    notes = getattr(content, "_metadata", {}).get("ppcomo", {})
    return content, Record.parse(notes.get("record"), path)


def _write_torch(path: Path, state: Arrays, record: Record) -> None:
    require("torch")
    import torch

    content: Any = OrderedDict(
        (key, torch.from_numpy(array.copy(order="C"))) for key, array in state.items()
    )
    content._metadata = {"ppcomo": {"record": record.model_dump_json()}}
    with write_whole(path) as file:
        torch.save(content, file)


_SAFETENSORS_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2", "I64": "<i8"}
_SAFETENSORS_TYPES |= {"I32": "<i4", "BOOL": "?"}


def _read_safetensors(path: Path) -> tuple[Any, Record]:
    import safetensors

    try:
        with safetensors.safe_open(path, "numpy") as file:
            notes = file.metadata() or {}
        # From the raw bytes, since the library's numpy reader has no bfloat16.
        content = {
            key: np.frombuffer(it["data"], _SAFETENSORS_TYPES[it["dtype"]]).reshape(it["shape"])
            for key, it in sorted(safetensors.deserialize(path.read_bytes()))
        }
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is damaged, cut short or not safetensors ({error})") from None
    except KeyError as error:
        raise UserError(f"{path} holds tensors of type {error}, which can't be read") from None
    return content, Record.parse(notes.get("ppcomo"), path)


def _write_safetensors(path: Path, state: Arrays, record: Record) -> None:
    from safetensors.numpy import save

    contiguous = {key: np.require(array, requirements="C") for key, array in state.items()}
    with write_whole(path) as file:
        file.write(save(contiguous, {"format": "pt", "ppcomo": record.model_dump_json()}))


@dataclass(frozen=True)
class Format:
    read: Callable[[Path], tuple[Any, Record]]
    write: Callable[[Path, Arrays, Record], None]
    torch_layout: bool


FORMATS = {
    ".pdparams": Format(read_pickle, write_pickle, torch_layout=False),
    ".pt": Format(_read_torch, _write_torch, torch_layout=True),
    ".pth": Format(_read_torch, _write_torch, torch_layout=True),
    ".safetensors": Format(_read_safetensors, _write_safetensors, torch_layout=True),
}


def format_of(path: Path) -> Format:
    if (suffix := path.suffix.lower()) not in FORMATS:
        raise UserError(f"{path} should end in one of: {', '.join(FORMATS)}")
    return FORMATS[suffix]


def find_weights(name: str | Path) -> Path:
    """The file `name`, with or without its suffix."""
    given = Path(name).expanduser()
    for path in (given, *(Path(f"{given}{suffix}") for suffix in FORMATS)):
        if path.is_file():
            return path
    if given.is_dir():
        raise UserError(f"{given} is a folder; name the weights in it, like {given / 'best_model'}")
    nearby = [path.stem for path in given.parent.glob("*") if path.suffix in FORMATS]
    raise UserError(f"no weights at {given}. {suggest(given.stem, nearby[:20]) if nearby else ''}")


def read_weights(name: str | Path) -> WeightsFile:
    path = find_weights(name)
    kind = format_of(path)
    content, record = kind.read(path)
    return WeightsFile(path, _state_dict(content, path), record, kind.torch_layout)


def write_weights(path: Path, weights: Arrays, como_layers: ComoLayers, record: Record) -> None:
    kind = format_of(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    kind.write(
        path, to_torch_layout(weights, como_layers) if kind.torch_layout else weights, record
    )


def _state_dict(content: Any, path: Path) -> Arrays:
    """The arrays, without the wrappers and prefixes that trainers put around them."""
    if not isinstance(content, Mapping):
        raise UserError(f"{path} should hold a dictionary of weights")
    for wrapper in _WRAPPERS:
        if isinstance(content.get(wrapper), Mapping):
            content = content[wrapper]
    arrays = {
        str(key): _as_array(value, key, path)
        for key, value in content.items()
        if key != "StructuredToParameterName@@"
    }
    for prefix in _PREFIXES * 2:  # Twice, as they come in either order.
        if all(key.startswith(prefix) for key in arrays):
            arrays = {key.removeprefix(prefix): array for key, array in arrays.items()}
    return arrays


def _as_array(value: Any, key: object, path: Path) -> np.ndarray:
    if isinstance(value, tuple) and len(value) == 2:  # paddle.save's (name, array) in a wrapper.
        value = value[1]
    if type(value).__module__.startswith("torch"):
        value = to_array(value)
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "fiub":
        raise UserError(f"{path} is not a file of weights: its entry {key!r} is not a tensor")
    if value.dtype == np.uint16:  # How Paddle stores bfloat16: the upper half of a float32.
        return (value.astype(np.uint32) << 16).view(np.float32)
    return value.astype(np.float32) if value.dtype == np.float16 else value
