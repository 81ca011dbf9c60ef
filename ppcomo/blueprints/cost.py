"""A blueprint's size and work, counted without building it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from ppcomo.blueprints import parts

Map = tuple[int, int]
"""Height and width."""


@dataclass
class Cost:
    parameters: int = 0
    """Trainable ones."""
    flops: int = 0
    """Twice the multiply-adds of convolutions and linear layers, for one image."""
    layers: int = 0
    """Convolutions and linear layers. A COMO layer counts once."""

    def add(self, weights: int, others: int, uses: int = 1) -> None:
        self.layers += weights > 0
        self.parameters += weights + others
        self.flops += 2 * weights * uses


def count(part: parts.Part, height: int, width: int) -> Cost:
    cost = Cost()
    _walk(part, (height, width), cost)
    return cost


def _walk(part: parts.Part, size: Map, cost: Cost) -> Map:
    """Add the part's cost, and return the size of its output."""
    match part:
        case parts.Conv():
            kernel = part.kernel_size
            padding = parts.same_padding(kernel) if part.padding is None else part.padding
            size = _slide(size, kernel, part.stride, padding)
            filters = part.out_channels * (part.splits if isinstance(part, parts.Como) else 1)
            weights = filters * part.in_channels // part.groups * math.prod(_pair(kernel))
            cost.add(weights, filters * (2 if part.batch_norm else part.bias), math.prod(size))
        case parts.Pool(_, kernel, stride, padding, ceil_mode):
            size = _slide(size, kernel, stride, padding, ceil=ceil_mode)
        case parts.Norm(channels):
            cost.add(0, 2 * channels)
        case parts.SqueezeExcite(channels, hidden):
            cost.add(channels * hidden, hidden)
            cost.add(hidden * channels, channels)
        case parts.Head(channels, class_num):
            cost.add(channels * class_num, class_num)
        case parts.Residual(body, shortcut):
            size = _walk(parts.Branches([body, shortcut]), size, cost)
        case parts.Branches(branches):
            size, *_ = (_walk(branch, size, cost) for branch in branches)
        case parts.Relu() | parts.Dropout():
            pass
        case _:
            for child in part.values() if isinstance(part, Mapping) else part:
                size = _walk(child, size, cost)
    return size


def _pair(size: parts.Size) -> Map:
    return (size, size) if isinstance(size, int) else size


def _slide(
    size: Map, kernel: parts.Size, stride: int, padding: parts.Size, *, ceil: bool = False
) -> Map:
    height, width = (
        (side + 2 * pad - window + ceil * (stride - 1)) // stride + 1
        for side, window, pad in zip(size, _pair(kernel), _pair(padding), strict=True)
    )
    return height, width
