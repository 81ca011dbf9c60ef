"""Wide ResNet: three stages of pre-activation blocks, with dropout inside each."""

from ppcomo.blueprints.activations import IDENTITY
from ppcomo.blueprints.options import ResidualOptions
from ppcomo.blueprints.parts import Blueprint, Conv, Dropout, Head, Norm, Residual
from ppcomo.blueprints.registry import register_network
from ppcomo.blueprints.resnet import stem

STEM, WIDTHS, BLOCKS = 16, (160, 320, 640), 4


def block(channels: int, width: int, stride: int, options: ResidualOptions) -> Residual:
    first = options.inner(Conv(channels, width, 3, stride))
    second = options.inner(Conv(width, width, 3, batch_norm=False, activation=IDENTITY))
    shortcut = options.projection(channels, width, stride, batch_norm=False)
    return Residual([Norm(channels), first, Dropout(0.5), second], shortcut, activation=IDENTITY)


def wide_resnet(options: ResidualOptions) -> Blueprint:
    channels = options.scaled(STEM)
    bare = [Conv(3, channels, batch_norm=False, activation=IDENTITY)]
    network: Blueprint = {"stem": stem(options, channels) if options.large_stem else bare}
    for stage, width in enumerate(map(options.scaled, WIDTHS), start=1):
        first = block(channels, width, 2 if stage > 1 else 1, options)
        network[f"stage{stage}"] = [first, *[block(width, width, 1, options)] * (BLOCKS - 1)]
        channels = width
    return network | {"norm": Norm(channels), "head": Head(channels, options.class_num)}


register_network("WRN_28_10", wide_resnet, ResidualOptions)
