"""The parts that networks are drawn from. A list or a dict of parts runs them in order."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, is_dataclass, replace
from typing import Any, Literal

from ppcomo.blueprints.activations import IDENTITY, RELU, Activation, ReLU
from ppcomo.blueprints.combinations import MAX, Combination
from ppcomo.utils.registry import Component

type Size = int | tuple[int, int]


def same_padding(kernel_size: Size) -> Size:
    """The padding that keeps a map's size at stride 1."""
    if isinstance(kernel_size, int):
        return kernel_size // 2
    return kernel_size[0] // 2, kernel_size[1] // 2


class _TakesRelu(type):
    def __call__(cls, *fields: Any, relu: bool | None = None, **named: Any) -> Any:
        part = super().__call__(*fields, **named)
        if isinstance(flag := part.activation if relu is None else relu, bool):
            vars(part)["activation"] = RELU if flag else IDENTITY
        return part


class _Activated(metaclass=_TakesRelu):
    """`relu=False` is short for `activation=IDENTITY`."""

    @property
    def relu(self) -> bool:
        return vars(self)["activation"] != IDENTITY


@dataclass(frozen=True)
class Conv(_Activated):
    """Convolution, batch norm, activation. Without batch norm it has a bias, if `bias` is on."""

    in_channels: int
    out_channels: int
    kernel_size: Size = 3
    stride: int = 1
    padding: Size | None = None
    groups: int = 1
    batch_norm: bool = True
    bias: bool = True
    activation: Activation = RELU


@dataclass(frozen=True)
class Como(Conv):
    """The element-wise maximum of `splits` convolutions, each with its own batch norm."""

    splits: int = 2
    combine: Combination = MAX


@dataclass(frozen=True)
class Norm:
    """Batch norm and an activation, as they lead a pre-activation block."""

    channels: int
    activation: Activation = RELU


Relu = ReLU
"""Any activation is a part too."""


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
class Residual(_Activated):
    body: Part
    shortcut: Part = ()
    activation: Activation = RELU


@dataclass(frozen=True)
class Branches:
    """Parts that read the same input; their outputs are joined along the channels."""

    branches: Sequence[Part]


@dataclass(frozen=True)
class SqueezeExcite:
    channels: int
    hidden: int
    activation: Activation = RELU


@dataclass(frozen=True)
class Head:
    """Global average pooling, dropout and the classifier."""

    channels: int
    class_num: int
    dropout: float = 0.0


type Unit = Conv | Norm | Activation | Dropout | Pool | Residual | Branches | SqueezeExcite | Head
type Part = Unit | Sequence[Part] | Mapping[str, Part]
type Blueprint = dict[str, Part]
"""A whole network: its stages by name, ending in `head`."""


def with_activation(part: Any, activation: Activation) -> Any:
    """A copy with `activation` in place of every ReLU."""
    match part:
        case Component() | str():
            return activation if type(part) is ReLU else part
        case Mapping():
            return {name: with_activation(child, activation) for name, child in part.items()}
        case Iterable():
            return tuple(with_activation(child, activation) for child in part)
        case _ if is_dataclass(part) and not isinstance(part, type):
            return replace(part, **with_activation(vars(part), activation))
    return part
