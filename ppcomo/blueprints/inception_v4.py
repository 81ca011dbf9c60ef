"""Inception-v4."""

from ppcomo.blueprints.inception import (
    COLUMN3,
    COLUMN7,
    HALVE,
    ROW3,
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


def stem(large: bool) -> list[Part]:
    """The small stem is the original with its strides taken out and its layers padded."""
    stride, padded = (2, False) if large else (1, True)
    pool, last = Pool("max", 3, stride, padding=int(padded)), conv(96, 3, padded=padded)
    return [
        conv(32, 3, stride, padded=False),
        conv(32, 3, padded=padded),
        conv(64, 3),
        branches(conv(96, 3, stride, padded=padded), pool),
        branches([conv(64), conv(64, COLUMN7), conv(64, ROW7), last], [conv(64), last]),
        branches(pool, conv(192, 3, stride, padded=padded)),
    ]


def reduction_b(*, padded: bool) -> Branches:
    return branches(
        [conv(192), halving(192, padded=padded)],
        [conv(256), conv(256, ROW7), conv(320, COLUMN7), halving(320, padded=padded)],
        Pool("max", 3, stride=2, padding=int(padded)),
    )


BLOCK_A = branches(
    conv(96),
    [conv(64), conv(96, 3)],
    [conv(64), conv(96, 3), conv(96, 3)],
    [SMOOTH, conv(96)],
)
REDUCTION_A = branches(halving(384), [conv(192), conv(224, 3), halving(256)], HALVE)
BLOCK_B = branches(
    conv(384),
    [conv(192), conv(224, ROW7), conv(256, COLUMN7)],
    [conv(192), conv(192, ROW7), conv(224, COLUMN7), conv(224, ROW7), conv(256, COLUMN7)],
    [SMOOTH, conv(128)],
)
BLOCK_C = branches(
    conv(256),
    [conv(384), fork(256)],
    [conv(384), conv(448, ROW3), conv(512, COLUMN3), fork(256)],
    [SMOOTH, conv(256)],
)


def inception_v4(options: InceptionOptions) -> Blueprint:
    table: dict[str, Part] = {
        "stem": stem(options.large_stem),
        "stage1": [BLOCK_A] * 4,
        "stage2": [REDUCTION_A, *[BLOCK_B] * 7],
        "stage3": [reduction_b(padded=not options.large_stem), *[BLOCK_C] * 3],
    }
    return wire(table, options, dropout=0.2)


register_network("InceptionV4", inception_v4, InceptionOptions, como=False)
