"""What `Arch` can set, and the paper's rule for where COMO goes."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import field_validator

from ppcomo.blueprints.activations import ACTIVATIONS, IDENTITY, RELU, Activation
from ppcomo.blueprints.combinations import COMBINATIONS, MAX, Combination
from ppcomo.blueprints.parts import Como, Conv, Part, Pool
from ppcomo.utils.registry import Named
from ppcomo.utils.settings import Count, Settings

SMALL_IMAGE = 64
FULL_WIDTH = 64


class Options(Settings):
    """What every network is told."""

    class_num: Count = 1000
    image_size: Count = 224

    def identity(self) -> dict[str, Any]:
        """The settings that weights are tied to, apart from the number of classes."""
        return self.model_dump(mode="json", exclude={"class_num", "image_size"})


class PlainOptions(Options):
    stem: Literal["small", "large"] | None = None
    width: Count = FULL_WIDTH
    activation: Annotated[Activation, Named(ACTIVATIONS)] = RELU

    @property
    def large_stem(self) -> bool:
        return self.stem == "large" if self.stem else self.image_size > SMALL_IMAGE

    def identity(self) -> dict[str, Any]:
        return {**super().identity(), "stem": "large" if self.large_stem else "small"}

    def scaled(self, channels: int) -> int:
        """A full-size network's number of channels, at this `width`."""
        return max(1, round(channels * self.width / FULL_WIDTH))

    def inner(self, conv: Conv) -> Conv:
        """What stands in place of an ordinary convolution after the stem."""
        return conv

    def reduction(self, conv: Conv) -> Conv:
        """What stands in place of a reduction layer."""
        return conv


class ResidualOptions(PlainOptions):
    shortcut: Literal["strided", "avgpool"] = "strided"

    def projection(
        self, in_channels: int, out_channels: int, stride: int, *, batch_norm: bool = True
    ) -> Part:
        """A block's shortcut: nothing where the shape stays, else a reduction layer."""
        if stride == 1 and in_channels == out_channels:
            return ()
        conv = Conv(in_channels, out_channels, 1, batch_norm=batch_norm, activation=IDENTITY)
        if stride > 1 and self.shortcut == "avgpool":
            return [Pool("avg", stride, stride, ceil_mode=True), self.reduction(conv)]
        return self.reduction(replace(conv, stride=stride))


class ComoOptions(PlainOptions):
    """Mixed into a network's options, these make its `_COMO` variant."""

    splits: Count = 2
    placement: Literal["reduction", "all"] = "reduction"
    split_norm: bool = True
    split_kernel: Count = 3
    combine: Annotated[Combination, Named(COMBINATIONS)] = MAX

    @field_validator("split_kernel")
    @classmethod
    def _odd(cls, size: int) -> int:
        if size % 2 == 0:
            raise ValueError(f"should be odd, so that a split keeps the map's size, not {size}")
        return size

    def inner(self, conv: Conv) -> Conv:
        return self._split(conv) if self.placement == "all" else conv

    def reduction(self, conv: Conv) -> Conv:
        return self._split(conv, kernel_size=self.split_kernel, padding=None)

    def _split(self, conv: Conv, **changes: Any) -> Como:
        fields: dict[str, Any] = vars(conv) | changes | {"batch_norm": self.split_norm}
        return Como(**fields, splits=self.splits, combine=self.combine)
