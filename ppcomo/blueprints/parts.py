"""The parts that networks are drawn from. A list or a dict of parts runs them in order."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

Size: TypeAlias = int | tuple[int, int]


def same_padding(kernel_size: Size) -> Size:
    """The padding that keeps a map's size at stride 1."""
    if isinstance(kernel_size, int):
        return kernel_size // 2
    return kernel_size[0] // 2, kernel_size[1] // 2


@dataclass(frozen=True)
class Conv:
    """Convolution, batch norm, ReLU. Without batch norm it has a bias, unless `bias` is off."""

    in_channels: int
    out_channels: int
    kernel_size: Size = 3
    stride: int = 1
    padding: Size | None = None
    groups: int = 1
    batch_norm: bool = True
    bias: bool = True
    relu: bool = True


@dataclass(frozen=True)
class Como(Conv):
    """The element-wise maximum of `splits` convolutions, each with its own batch norm."""

    splits: int = 2


@dataclass(frozen=True)
class Norm:
    """Batch norm and ReLU, as they lead a pre-activation block."""

    channels: int


@dataclass(frozen=True)
class Relu:
    pass


@dataclass(frozen=True)
class Dropout:
    rate: float


@dataclass(frozen=True)
class Pool:
    """Pooling. An average counts only the pixels inside the map."""

    kind: Literal["max", "avg"]
    kernel_size: int
    stride: int
    padding: int = 0
    ceil_mode: bool = False


@dataclass(frozen=True)
class Residual:
    body: Part
    shortcut: Part = ()
    relu: bool = True


@dataclass(frozen=True)
class Branches:
    """Parts that read the same input; their outputs are joined along the channels."""

    branches: Sequence[Part]


@dataclass(frozen=True)
class SqueezeExcite:
    channels: int
    hidden: int


@dataclass(frozen=True)
class Head:
    """Global average pooling, dropout and the classifier."""

    channels: int
    class_num: int
    dropout: float = 0.0


Unit: TypeAlias = Conv | Norm | Relu | Dropout | Pool | Residual | Branches | SqueezeExcite | Head
Part: TypeAlias = Unit | Sequence["Part"] | Mapping[str, "Part"]
Blueprint: TypeAlias = dict[str, Part]
"""A whole network: its stages by name, ending in `head`."""
