"""What the Inception networks share: tables that give only each layer's output channels."""

from collections.abc import Sequence
from dataclasses import replace

from pydantic import model_validator

from ppcomo.blueprints.options import PlainOptions
from ppcomo.blueprints.parts import Blueprint, Branches, Conv, Head, Part, Pool, Size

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
