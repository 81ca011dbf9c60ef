"""ResNet, ResNeXt and SE-ResNet. Their reduction layers are the projection shortcuts."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ppcomo.blueprints.activations import IDENTITY, RELU
from ppcomo.blueprints.options import PlainOptions, ResidualOptions
from ppcomo.blueprints.parts import Blueprint, Conv, Head, Part, Pool, Residual, SqueezeExcite
from ppcomo.blueprints.registry import register_network

CARDINALITY, SE_REDUCTION = 32, 16
Body = Callable[[int, int, int], list[Conv]]
"""(input channels, the stage's width, stride) -> the convolutions of a residual branch."""


def basic(channels: int, width: int, stride: int) -> list[Conv]:
    return [Conv(channels, width, 3, stride), Conv(width, width, 3, activation=IDENTITY)]


def bottleneck(channels: int, width: int, stride: int) -> list[Conv]:
    return [
        Conv(channels, width, 1),
        Conv(width, width, 3, stride),
        Conv(width, 4 * width, 1, activation=IDENTITY),
    ]


def grouped_bottleneck(channels: int, width: int, stride: int) -> list[Conv]:
    """ResNeXt's, 32x4d. As in the repository that the paper cites, the first 1x1 is grouped too."""
    groups = math.gcd(CARDINALITY, channels, width)  # A narrow network has room for fewer.
    return [
        Conv(channels, 2 * width, 1, groups=groups),
        Conv(2 * width, 2 * width, 3, stride, groups=groups),
        Conv(2 * width, 4 * width, 1, activation=IDENTITY),
    ]


def stem(options: PlainOptions, channels: int) -> list[Part]:
    if options.large_stem:
        return [Conv(3, channels, 7, stride=2), Pool("max", 3, stride=2, padding=1)]
    return [Conv(3, channels, 3)]


@dataclass(frozen=True)
class ResNet:
    body: Body
    depths: Sequence[int]
    squeeze_excite: bool = False
    """As in the repository that the paper cites, an activation comes before it."""

    def __call__(self, options: ResidualOptions) -> Blueprint:
        channels = options.width
        network: Blueprint = {"stem": stem(options, channels)}
        for stage, depth in enumerate(self.depths):
            blocks = []
            for index in range(depth):
                stride = 2 if stage > 0 and index == 0 else 1
                convs = self.body(channels, options.width * 2**stage, stride)
                shortcut = options.projection(channels, convs[-1].out_channels, stride)
                channels = convs[-1].out_channels
                body: list[Part] = [*map(options.inner, convs)]
                if self.squeeze_excite:
                    body[-1] = options.inner(replace(convs[-1], activation=RELU))
                    body.append(SqueezeExcite(channels, max(1, channels // SE_REDUCTION)))
                blocks.append(Residual(body, shortcut))
            network[f"stage{stage + 1}"] = blocks
        return network | {"head": Head(channels, options.class_num)}


RESNETS = {
    18: ResNet(basic, (2, 2, 2, 2)),
    34: ResNet(basic, (3, 4, 6, 3)),
    50: ResNet(bottleneck, (3, 4, 6, 3)),
    101: ResNet(bottleneck, (3, 4, 23, 3)),
    152: ResNet(bottleneck, (3, 8, 36, 3)),
}

for layers, resnet in RESNETS.items():
    register_network(f"ResNet{layers}", resnet, ResidualOptions)
    if layers > 18:
        register_network(
            f"SE_ResNet{layers}", replace(resnet, squeeze_excite=True), ResidualOptions
        )
for layers, depths in {50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 4, 36, 3)}.items():
    register_network(f"ResNeXt{layers}", ResNet(grouped_bottleneck, depths), ResidualOptions)
