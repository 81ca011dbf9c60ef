"""Inception-v3, without the auxiliary head, and v4: tables of each layer's output channels."""

from collections.abc import Sequence
from dataclasses import replace

from pydantic import model_validator

from ppcomo.blueprints.options import PlainOptions
from ppcomo.blueprints.parts import Blueprint, Branches, Conv, Head, Part, Pool, Size
from ppcomo.blueprints.registry import register_network

ROW3, COLUMN3, ROW7, COLUMN7 = (1, 3), (3, 1), (1, 7), (7, 1)
SMOOTH = Pool("avg", 3, stride=1, padding=1)
HALVE = Pool("max", 3, stride=2)


class InceptionOptions(PlainOptions):
    @model_validator(mode="after")
    def _image_survives(self) -> "InceptionOptions":
        stem, least = ("large", 75) if self.large_stem else ("small", 9)
        if self.image_size < least:
            raise ValueError(
                f"Inception's unpadded layers need images of at least {least} pixels with the "
                f"{stem} stem, not {self.image_size}"
            )
        return self


def conv(channels: int, kernel_size: Size = 1, stride: int = 1, *, padded: bool = True) -> Conv:
    """A convolution whose input channels `wire` fills in."""
    return Conv(0, channels, kernel_size, stride, None if padded else 0)


def halving(channels: int, *, padded: bool = False) -> Conv:
    return conv(channels, 3, stride=2, padded=padded)


def branches(*parts: Part) -> Branches:
    return Branches(parts)


def fork(channels: int) -> Branches:
    return branches(conv(channels, ROW3), conv(channels, COLUMN3))


def wire(table: dict[str, Part], options: PlainOptions, dropout: float) -> Blueprint:
    """The table as a network: each convolution scaled to `width` and told its input channels."""
    stages, channels = _chain(list(table.values()), 3, options)
    head = Head(channels, options.class_num, dropout)
    return {**dict(zip(table, stages, strict=True)), "head": head}


def _chain(parts: Sequence[Part], channels: int, options: PlainOptions) -> tuple[list[Part], int]:
    chain = []
    for part in parts:
        wired, channels = _wired(part, channels, options)
        chain.append(wired)
    return chain, channels


def _wired(part: Part, channels: int, options: PlainOptions) -> tuple[Part, int]:
    match part:
        case Conv():
            width = options.scaled(part.out_channels)
            return replace(part, in_channels=channels, out_channels=width), width
        case Branches():
            wired = [_wired(branch, channels, options) for branch in part.branches]
            return Branches([branch for branch, _ in wired]), sum(width for _, width in wired)
        case list():
            return _chain(part, channels, options)
        case _:
            return part, channels


V3_SMALL_STEM: list[Part] = [
    conv(32, 3),
    conv(32, 3),
    conv(64, 3),
    conv(80),
    conv(192, 3, padded=False),
]
V3_LARGE_STEM: list[Part] = [
    *(halving(32), conv(32, 3, padded=False), conv(64, 3), HALVE),
    *(conv(80), conv(192, 3, padded=False), HALVE),
]


def v3_block_a(pooled: int) -> Branches:
    return branches(
        conv(64),
        [conv(48), conv(64, 5)],
        [conv(64), conv(96, 3), conv(96, 3)],
        [SMOOTH, conv(pooled, 3)],  # The original's is 1x1; this is the cited repository's.
    )


def v3_block_c(inner: int) -> Branches:
    column, row = conv(inner, COLUMN7), conv(inner, ROW7)
    return branches(
        conv(192),
        [conv(inner), column, conv(192, ROW7)],
        [conv(inner), column, row, column, conv(192, ROW7)],
        [SMOOTH, conv(192)],
    )


V3_BLOCK_B = branches(halving(384), [conv(64), conv(96, 3), halving(96)], HALVE)
V3_BLOCK_D = branches(
    [conv(192), halving(320)],
    [conv(192), conv(192, ROW7), conv(192, COLUMN7), halving(192)],
    Pool("avg", 3, stride=2),
)
V3_BLOCK_E = branches(
    conv(320),
    [conv(384), fork(384)],
    [conv(448), conv(384, 3), fork(384)],
    [SMOOTH, conv(192)],
)


def inception_v3(options: InceptionOptions) -> Blueprint:
    table: dict[str, Part] = {
        "stem": V3_LARGE_STEM if options.large_stem else V3_SMALL_STEM,
        "stage1": [*map(v3_block_a, (32, 64, 64))],
        "stage2": [V3_BLOCK_B, *map(v3_block_c, (128, 160, 160, 192))],
        "stage3": [V3_BLOCK_D, V3_BLOCK_E, V3_BLOCK_E],
    }
    return wire(table, options, dropout=0.5)


register_network("InceptionV3", inception_v3, InceptionOptions, como=False)


def v4_stem(large: bool) -> list[Part]:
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


def v4_reduction_b(*, padded: bool) -> Branches:
    return branches(
        [conv(192), halving(192, padded=padded)],
        [conv(256), conv(256, ROW7), conv(320, COLUMN7), halving(320, padded=padded)],
        Pool("max", 3, stride=2, padding=int(padded)),
    )


V4_BLOCK_A = branches(
    conv(96),
    [conv(64), conv(96, 3)],
    [conv(64), conv(96, 3), conv(96, 3)],
    [SMOOTH, conv(96)],
)
V4_REDUCTION_A = branches(halving(384), [conv(192), conv(224, 3), halving(256)], HALVE)
V4_BLOCK_B = branches(
    conv(384),
    [conv(192), conv(224, ROW7), conv(256, COLUMN7)],
    [conv(192), conv(192, ROW7), conv(224, COLUMN7), conv(224, ROW7), conv(256, COLUMN7)],
    [SMOOTH, conv(128)],
)
V4_BLOCK_C = branches(
    conv(256),
    [conv(384), fork(256)],
    [conv(384), conv(448, ROW3), conv(512, COLUMN3), fork(256)],
    [SMOOTH, conv(256)],
)


def inception_v4(options: InceptionOptions) -> Blueprint:
    table: dict[str, Part] = {
        "stem": v4_stem(options.large_stem),
        "stage1": [V4_BLOCK_A] * 4,
        "stage2": [V4_REDUCTION_A, *[V4_BLOCK_B] * 7],
        "stage3": [v4_reduction_b(padded=not options.large_stem), *[V4_BLOCK_C] * 3],
    }
    return wire(table, options, dropout=0.2)


register_network("InceptionV4", inception_v4, InceptionOptions, como=False)
