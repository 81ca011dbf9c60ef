"""Xception: residual blocks of depthwise separable convolutions."""

from itertools import pairwise
from typing import Any

from ppcomo.blueprints.activations import IDENTITY, RELU
from ppcomo.blueprints.options import PlainOptions
from ppcomo.blueprints.parts import Blueprint, Conv, Head, Part, Pool, Residual
from ppcomo.blueprints.registry import register_network

MIDDLE_BLOCKS = 8
_BARE: dict[str, Any] = {"batch_norm": False, "bias": False, "activation": IDENTITY}


def separables(*widths: int, last_relu: bool = False) -> list[Part]:
    """A separable convolution from each width to the next, with ReLU between them."""
    layers: list[Part] = []
    for number, (channels, width) in enumerate(pairwise(widths), start=2):
        activation = RELU if last_relu or number < len(widths) else IDENTITY
        layers += [
            Conv(channels, channels, groups=channels, **_BARE),
            Conv(channels, width, 1, activation=activation),
        ]
    return layers


def pooled_block(*widths: int, stride: int = 2, first_relu: bool = True) -> Residual:
    body = [*[RELU] * first_relu, *separables(*widths), Pool("max", 3, stride, padding=1)]
    shortcut = Conv(widths[0], widths[-1], 1, stride, activation=IDENTITY)
    return Residual(body, shortcut, IDENTITY)


def xception(options: PlainOptions) -> Blueprint:
    c32, c64, c128, c256, c728 = map(options.scaled, (32, 64, 128, 256, 728))
    c1024, c1536, c2048 = map(options.scaled, (1024, 1536, 2048))
    middle = Residual([RELU, *separables(*[c728] * 4)], activation=IDENTITY)
    stride, padding = (2, 0) if options.large_stem else (1, 1)
    return {
        "stem": [Conv(3, c32, 3, stride, padding), Conv(c32, c64, 3, 1, padding)],
        "entry": [
            pooled_block(c64, c128, c128, first_relu=False),
            pooled_block(c128, c256, c256),
            pooled_block(c256, c728, c728, stride=stride),
        ],
        "middle": [middle] * MIDDLE_BLOCKS,
        "exit": [pooled_block(c728, c728, c1024), *separables(c1024, c1536, c2048, last_relu=True)],
        "head": Head(c2048, options.class_num),
    }


register_network("Xception", xception, PlainOptions, como=False)
