"""ResNet. Its reduction layers are the projection shortcuts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ppcomo.blueprints.activations import IDENTITY
from ppcomo.blueprints.options import PlainOptions, ResidualOptions
from ppcomo.blueprints.parts import Blueprint, Conv, Head, Part, Pool, Residual
from ppcomo.blueprints.registry import register_network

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


def stem(options: PlainOptions, channels: int) -> list[Part]:
    if options.large_stem:
        return [Conv(3, channels, 7, stride=2), Pool("max", 3, stride=2, padding=1)]
    return [Conv(3, channels, 3)]


@dataclass(frozen=True)
class ResNet:
    body: Body
    depths: Sequence[int]
    gate: Callable[[int], Part] | None = None
    """(channels) -> what ends each residual branch."""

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
                gate = [self.gate(channels)] if self.gate else []
                blocks.append(Residual([*map(options.inner, convs), *gate], shortcut))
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
