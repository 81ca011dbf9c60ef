"""Inception-v3, without the auxiliary head."""

from ppcomo.blueprints.inception import (
    COLUMN7,
    HALVE,
    ROW7,
    SMOOTH,
    InceptionOptions,
    branches,
    conv,
    fork,
    halving,
    wire,
)
from ppcomo.blueprints.parts import Blueprint, Branches, Part, Pool
from ppcomo.blueprints.registry import register_network

SMALL_STEM: list[Part] = [
    conv(32, 3),
    conv(32, 3),
    conv(64, 3),
    conv(80),
    conv(192, 3, padded=False),
]
LARGE_STEM: list[Part] = [
    *(halving(32), conv(32, 3, padded=False), conv(64, 3), HALVE),
    *(conv(80), conv(192, 3, padded=False), HALVE),
]


def block_a(pooled: int) -> Branches:
    return branches(
        conv(64),
        [conv(48), conv(64, 5)],
        [conv(64), conv(96, 3), conv(96, 3)],
        [SMOOTH, conv(pooled, 3)],  # The original's is 1x1; this is the cited repository's.
    )


def block_c(inner: int) -> Branches:
    column, row = conv(inner, COLUMN7), conv(inner, ROW7)
    return branches(
        conv(192),
        [conv(inner), column, conv(192, ROW7)],
        [conv(inner), column, row, column, conv(192, ROW7)],
        [SMOOTH, conv(192)],
    )


BLOCK_B = branches(halving(384), [conv(64), conv(96, 3), halving(96)], HALVE)
BLOCK_D = branches(
    [conv(192), halving(320)],
    [conv(192), conv(192, ROW7), conv(192, COLUMN7), halving(192)],
    Pool("avg", 3, stride=2),
)
BLOCK_E = branches(
    conv(320),
    [conv(384), fork(384)],
    [conv(448), conv(384, 3), fork(384)],
    [SMOOTH, conv(192)],
)


def inception_v3(options: InceptionOptions) -> Blueprint:
    table: dict[str, Part] = {
        "stem": LARGE_STEM if options.large_stem else SMALL_STEM,
        "stage1": [*map(block_a, (32, 64, 64))],
        "stage2": [BLOCK_B, *map(block_c, (128, 160, 160, 192))],
        "stage3": [BLOCK_D, BLOCK_E, BLOCK_E],
    }
    return wire(table, options, dropout=0.5)


register_network("InceptionV3", inception_v3, InceptionOptions, como=False)
