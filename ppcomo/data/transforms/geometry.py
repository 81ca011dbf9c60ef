"""Resizing, cropping, padding and flipping."""

import bisect
import math
from typing import Literal

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image
from pydantic import PositiveFloat, model_validator

from ppcomo.data.rng import BatchRng
from ppcomo.data.transform import TRANSFORMS, Colour, Level, Transform, WidthHeight, between
from ppcomo.utils.errors import UserError
from ppcomo.utils.settings import Count, Fraction, Whole, key_error

MAX_RESIZED_PIXELS = 2**27
WARP_MARGIN = 0.2
_FILTERS: dict[str, dict[str, int]] = {
    "cv2": {
        "nearest": cv2.INTER_NEAREST,
        "bilinear": cv2.INTER_LINEAR,
        "bicubic": cv2.INTER_CUBIC,
        "lanczos": cv2.INTER_LANCZOS4,
        "area": cv2.INTER_AREA,
    },
    "pil": {member.name.lower(): member for member in Image.Resampling},
}


class _Resampling(Transform):
    interpolation: str = "bilinear"
    backend: Literal["cv2", "pil"] = "cv2"

    @model_validator(mode="after")
    def _known_filter(self) -> "_Resampling":
        if self.interpolation not in (known := _FILTERS[self.backend]):
            raise key_error("interpolation", f"should be one of: {', '.join(known)}")
        return self

    def resize(self, image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
        if size[0] * size[1] > MAX_RESIZED_PIXELS:
            raise UserError(f"{self.name} would make {size[0]} x {size[1]} pixels, too many")
        resample = _FILTERS[self.backend][self.interpolation]
        if self.backend == "pil":
            if image.dtype != np.uint8:
                raise UserError(f"{self.name} with `backend: pil` must come before NormalizeImage")
            return np.asarray(Image.fromarray(image).resize(size, resample))
        return cv2.resize(image, size, interpolation=resample)

    def resize_all(self, images: np.ndarray, size: tuple[int, int]) -> np.ndarray:
        if size[::-1] == images.shape[1:3]:
            return images
        return np.stack([self.resize(image, size) for image in images])


@TRANSFORMS.register
class ResizeImage(_Resampling):
    """To `size`, or in proportion so that the short side is `resize_short`."""

    size: WidthHeight | None = None
    resize_short: Count | None = None

    @model_validator(mode="after")
    def _one_target(self) -> "ResizeImage":
        if (self.size is None) == (self.resize_short is None):
            raise ValueError("needs either `size` or `resize_short` for ResizeImage")
        return self

    def __call__(self, images: np.ndarray, rng: BatchRng) -> np.ndarray:
        return self.resize_all(
            images, self.size or _with_short_side(images, self.resize_short or 1)
        )


@TRANSFORMS.register
class ShrinkEarly(_Resampling):
    """Cheaper first epochs: the short side is `sizes[i]` up to and including epoch `until[i]`."""

    sizes: list[Count]
    until: list[Count]

    @model_validator(mode="after")
    def _one_epoch_a_size(self) -> "ShrinkEarly":
        if len(self.until) != len(self.sizes) or self.until != sorted(self.until):
            raise key_error("until", "should have an epoch for each of `sizes`, in rising order")
        return self

    def __call__(self, images: np.ndarray, rng: BatchRng) -> np.ndarray:
        if (stage := bisect.bisect_right(self.until, rng.epoch)) == len(self.sizes):
            return images
        return self.resize_all(images, _with_short_side(images, self.sizes[stage]))


def _with_short_side(images: np.ndarray, side: int) -> tuple[int, int]:
    _, height, width, _ = images.shape
    factor = side / min(height, width)
    return round(width * factor), round(height * factor)


@TRANSFORMS.register
class RandCropImage(_Resampling):
    """A patch of random area (`scale`) and aspect (`ratio`), resized to `size`."""

    size: WidthHeight
    scale: tuple[Fraction, Fraction] = (0.08, 1.0)
    ratio: tuple[PositiveFloat, PositiveFloat] = (3 / 4, 4 / 3)
    use_log_aspect: bool = False

    def apply(self, image: np.ndarray, random: np.random.Generator) -> np.ndarray:
        height, width, _ = image.shape
        shape, extent, down, across = random.random(4).tolist()
        aspect = between(*self.ratio, shape, log=self.use_log_aspect)
        largest = min(width / height / aspect, height / width * aspect)
        low, high = (min(share, largest) for share in self.scale)
        area = width * height * between(low, high, extent)
        columns = max(1, int(math.sqrt(area * aspect)))
        rows = max(1, int(math.sqrt(area / aspect)))
        top, left = int(down * (height - rows + 1)), int(across * (width - columns + 1))
        return self.resize(image[top : top + rows, left : left + columns], self.size)


class _Crop(Transform):
    size: WidthHeight

    def margins(self, images: np.ndarray) -> tuple[int, int]:
        """The rows and columns that the crop leaves out."""
        _, height, width, _ = images.shape
        if width < self.size[0] or height < self.size[1]:
            raise UserError(
                f"{self.name} can't cut {self.size[0]} x {self.size[1]} pixels out of "
                f"{width} x {height}; put ResizeImage before it"
            )
        return height - self.size[1], width - self.size[0]


@TRANSFORMS.register
class CropImage(_Crop):
    """The central `size` pixels."""

    def __call__(self, images: np.ndarray, rng: BatchRng) -> np.ndarray:
        top, left = (margin // 2 for margin in self.margins(images))
        return images[:, top : top + self.size[1], left : left + self.size[0]]


@TRANSFORMS.register
class RandCropImageV2(_Crop):
    """`size` pixels from a random place."""

    def __call__(self, images: np.ndarray, rng: BatchRng) -> np.ndarray:
        tops, lefts = (rng.below(margin + 1) for margin in self.margins(images))
        windows = sliding_window_view(images, (1, self.size[1], self.size[0], 3))
        return windows[np.arange(len(images)), tops, lefts, 0, 0]


@TRANSFORMS.register
class RandWarp(Transform):
    """Shifts and zooms the middle of the image. The margins give way, so nothing is cut off.

    `shift` is the most that the middle moves and `zoom` that its edges do, as shares of a side.
    """

    shift: Fraction = 0.125
    zoom: Fraction = 0.05

    @model_validator(mode="after")
    def _within_the_margin(self) -> "RandWarp":
        if self.shift + self.zoom > WARP_MARGIN:
            raise key_error("shift", f"and `zoom` should add up to at most {WARP_MARGIN}")
        return self

    def __call__(self, images: np.ndarray, rng: BatchRng) -> np.ndarray:
        rows, columns = (self._origins(length, rng) for length in images.shape[1:3])
        warped = np.empty(images.shape, images.dtype)
        for image, down, across, target in zip(images, rows, columns, warped, strict=True):
            grid = np.meshgrid(across, down)
            cv2.remap(image, *grid, cv2.INTER_LINEAR, target, cv2.BORDER_REPLICATE)
        return warped

    def _origins(self, length: int, rng: BatchRng) -> np.ndarray:
        """Along one axis, where in each image each new pixel comes from."""
        along, knots = np.linspace(0, 1, length), [0, WARP_MARGIN, 1 - WARP_MARGIN, 1]
        shift, zoom = (rng.uniform(-most, most)[:, None] for most in (self.shift, self.zoom))
        shift = (shift * (length - 1)).round() / max(length - 1, 1)  # Whole pixels blur less.
        moves = shift * np.interp(along, knots, [0, 1, 1, 0])
        moves += zoom * np.interp(along, knots, [0, 1, -1, 0])
        return ((along + moves) * (length - 1)).astype(np.float32)


@TRANSFORMS.register
class Pad_paddle_vision(Transform):
    """`padding` pixels on every side; or across and down; or left, top, right and bottom."""

    padding: Whole | tuple[Whole, Whole] | tuple[Whole, Whole, Whole, Whole]
    fill: Level | Colour = 0
    padding_mode: Literal["constant", "edge", "reflect", "symmetric"] = "constant"

    def __call__(self, images: np.ndarray, rng: BatchRng) -> np.ndarray:
        count, height, width, _ = images.shape
        left, top, right, bottom = np.resize(self.padding, 4)
        if self.padding_mode != "constant":
            return np.pad(images, [(0, 0), (top, bottom), (left, right), (0, 0)], self.padding_mode)
        padded = np.full(
            (count, top + height + bottom, left + width + right, 3), self.fill, images.dtype
        )
        padded[:, top : top + height, left : left + width] = images
        return padded


@TRANSFORMS.register
class RandFlipImage(Transform):
    """Flips half of the images: `flip_code` 1 left to right, 0 upside down, -1 both."""

    flip_code: Literal[1, 0, -1] = 1
    alternate: bool = False
    """Flip each image in every second epoch, so that two epochs show both of its forms."""

    def __call__(self, images: np.ndarray, rng: BatchRng) -> np.ndarray:
        chosen = rng.alternating() if self.alternate else rng.uniform() < 0.5
        return flipped(images, chosen, self.flip_code)


def flipped(images: np.ndarray, chosen: np.ndarray, flip_code: int = 1) -> np.ndarray:
    if not chosen.any():
        return images
    turned = images[chosen] if flip_code == 1 else images[chosen, ::-1]
    if flip_code != 0:
        # As one tall picture: numpy is slow to reverse pixels of three bytes.
        turned = cv2.flip(turned.reshape(-1, *images.shape[2:]), 1).reshape(turned.shape)
    if chosen.all():
        return turned
    images = images.copy()
    images[chosen] = turned
    return images
