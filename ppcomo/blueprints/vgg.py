"""VGG with batch norm. Its reduction layers follow a pool and raise the channels."""

from collections.abc import Sequence
from functools import partial

from ppcomo.blueprints.options import PlainOptions
from ppcomo.blueprints.parts import Blueprint, Conv, Head, Part, Pool
from ppcomo.blueprints.registry import register_network

WIDTHS = (1, 2, 4, 8, 8)
DEPTHS = {11: (1, 1, 2, 2, 2), 13: (2, 2, 2, 2, 2), 16: (2, 2, 3, 3, 3), 19: (2, 2, 4, 4, 4)}


class VggOptions(PlainOptions):
    @property
    def large_stem(self) -> bool:
        """VGG never had a strided stem, so it is the same network at every size."""
        return False


def vgg(depths: Sequence[int], options: VggOptions) -> Blueprint:
    network: Blueprint = {}
    channels = 3
    for stage, (depth, factor) in enumerate(zip(depths, WIDTHS, strict=True), start=1):
        width = factor * options.width
        first = Conv(channels, width)
        if stage > 1:
            first = options.reduction(first) if width > channels else options.inner(first)
        rest: list[Part] = [options.inner(Conv(width, width))] * (depth - 1)
        network[f"stage{stage}"] = [first, *rest, Pool("max", 2, 2, ceil_mode=True)]
        channels = width
    return network | {"head": Head(channels, options.class_num)}


for layers, depths in DEPTHS.items():
    register_network(f"VGG{layers}", partial(vgg, depths), VggOptions)
