"""What a transform is. The transforms themselves are in `transforms/`."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, Field

from ppcomo.blueprints.options import SMALL_IMAGE
from ppcomo.data.rng import BatchRng
from ppcomo.utils.registry import Component, Components
from ppcomo.utils.settings import Count, Whole

TRANSFORMS = Components("transform", "ppcomo.data.transforms")
BATCH_TRANSFORMS = Components("batch transform", "ppcomo.data.transforms")

WidthHeight = Annotated[
    tuple[Count, Count],
    BeforeValidator(lambda size: size if isinstance(size, list | tuple) else (size, size)),
]
"""One number for a square, or PaddleClas's order of two."""
Level = Annotated[Whole, Field(le=255)]
Colour = tuple[Level, Level, Level]


def _divided(value: Any) -> Any:
    if not isinstance(value, str) or "/" not in value:
        return value
    try:
        top, bottom = map(float, value.split("/"))
        return top / bottom
    except (ValueError, ZeroDivisionError):
        raise ValueError(f"should be a number or a quotient like 1/255, not {value}") from None


QUOTIENT = BeforeValidator(_divided)
"""Annotates a number that PaddleClas's configs write like `1.0/255.0`."""


class Transform(Component):
    """Maps images of one size, N x height x width x 3, to new ones. It never writes to its input.

    Define `__call__` to treat them all at once, or else `apply` to treat one.
    """

    def __call__(self, images: np.ndarray, rng: BatchRng) -> np.ndarray:
        return np.stack(list(map(self.apply, images, rng.generators())))

    def apply(self, image: np.ndarray, random: np.random.Generator) -> np.ndarray:
        raise NotImplementedError


class BatchTransform(Component):
    """Mixes a finished batch, N x height x width x 3, and its soft labels, N x classes."""

    def __call__(
        self, images: np.ndarray, targets: np.ndarray, random: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        raise NotImplementedError


def between(low: float, high: float, share: float, *, log: bool = False) -> float:
    """`share` of the way from `low` to `high`, on a linear or a logarithmic scale."""
    return low * (high / low) ** share if log else low + (high - low) * share


def box_around(
    random: np.random.Generator, within: tuple[int, ...], size: tuple[int, int]
) -> tuple[slice, slice]:
    """The rows and columns of a box around a random pixel, cut off at the image's edges."""
    rows, columns = (
        slice(max(centre - length // 2, 0), centre + length // 2)
        for centre, length in zip(random.integers(within).tolist(), size, strict=True)
    )
    return rows, columns


def apply_transforms(
    transforms: Iterable[Transform], images: np.ndarray, rng: BatchRng
) -> np.ndarray:
    for transform in transforms:
        images = transform(images, rng)
    return images.astype(np.float32, copy=False)


def preprocess(transforms: Iterable[Transform], pixels: np.ndarray) -> np.ndarray:
    """N x H x W x 3 pixels as NCHW. A random transform treats every image alike."""
    rng = BatchRng.of(0, 0, np.zeros(len(pixels), np.intp))
    return apply_transforms(transforms, pixels, rng).transpose(0, 3, 1, 2)


def output_shape(transforms: Iterable[Transform], shape: tuple[int, ...]) -> tuple[int, ...]:
    """Channels, height and width that the transforms make of an image of that shape."""
    return preprocess(transforms, np.zeros((1, *shape[1:], 3), np.uint8)).shape[1:]


Preset = Literal["whole_image", "crop_and_flip"]


def default_transforms(
    height: int, width: int, *, training: bool, preset: Preset = "whole_image"
) -> list[dict[str, Any]]:
    ops = {"whole_image": _whole_image, "crop_and_flip": _crop_and_flip}[preset]
    steps = {**ops(max(height, width), {"size": [width, height]}, training), "NormalizeImage": {}}
    return [{name: settings} for name, settings in steps.items()]


def _whole_image(side: int, size: dict[str, Any], training: bool) -> dict[str, Any]:
    # Pillow's filter takes in every pixel; OpenCV's skips most of a large photo's.
    ops = {"DecodeImage": {"draft": side}, "ResizeImage": {**size, "backend": "pil"}}
    return ops | {"RandWarp": {}} if training else ops


def _crop_and_flip(side: int, size: dict[str, Any], training: bool) -> dict[str, Any]:
    """CIFAR's usual augmentation for small images, and ImageNet's for large ones."""
    ops: dict[str, Any]
    if side <= SMALL_IMAGE:
        ops = {"ResizeImage": {"resize_short": side}, "CropImage": size}
        if training:
            ops |= {"Pad_paddle_vision": {"padding": side // 8}, "RandCropImageV2": size}
    elif training:
        ops = {"RandCropImage": size}
    else:
        ops = {"ResizeImage": {"resize_short": round(side * 256 / 224)}, "CropImage": size}
    return {"DecodeImage": {}, **ops, **({"RandFlipImage": {}} if training else {})}
