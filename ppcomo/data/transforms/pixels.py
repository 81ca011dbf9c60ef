"""Transforms of the pixels' values: decoding, normalisation and colour jitter."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

import cv2
import numpy as np
from PIL import Image, ImageEnhance
from pydantic import BeforeValidator, Field, PositiveFloat

from ppcomo.data.images import Decoding, Levels
from ppcomo.data.rng import BatchRng
from ppcomo.data.transform import QUOTIENT, TRANSFORMS, Transform, between
from ppcomo.utils.errors import UserError
from ppcomo.utils.settings import Amount, Count


@TRANSFORMS.register
class DecodeImage(Transform):
    """Images always arrive decoded, as RGB; `to_rgb: false` turns them to BGR."""

    to_rgb: bool = True
    draft: Count | None = None
    channel_first: Literal[False] = False
    to_np: Literal[True] = True
    backend: Literal["cv2", "pil"] = "cv2"
    """PaddleClas's choice of decoder. Both give the same pixels."""

    def __call__(self, images: np.ndarray, rng: BatchRng) -> np.ndarray:
        return images if self.to_rgb else images[..., ::-1]


def decoding_for(transforms: Iterable[Transform], levels: Levels | None) -> Decoding:
    drafts = (it.draft for it in transforms if isinstance(it, DecodeImage))
    return Decoding(levels, next(drafts, None))


@TRANSFORMS.register
class NormalizeImage(Transform):
    """(pixel x `scale` - `mean`) / `std`, for each channel."""

    scale: Annotated[PositiveFloat, QUOTIENT] = 1 / 255
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.229, 0.224, 0.225)
    order: Literal["", "hwc", "chw"] = ""
    channel_num: Literal[3] = 3
    output_fp16: Literal[False] = False

    def __call__(self, images: np.ndarray, rng: BatchRng) -> np.ndarray:
        # As one affine map of colours: numpy is slow to broadcast along an axis of three.
        std = np.array(self.std)
        affine = np.column_stack([np.diag(self.scale / std), -np.array(self.mean) / std])
        pixels = images.astype(np.float32, order="C").reshape(-1, *images.shape[2:])
        return cv2.transform(pixels, affine).reshape(images.shape)


@TRANSFORMS.register
class ToCHWImage(Transform):
    """Accepted for PaddleClas's sake: every batch is handed over as NCHW."""

    def __call__(self, images: np.ndarray, rng: BatchRng) -> np.ndarray:
        return images


def to_pillow(image: np.ndarray, transform_name: str) -> Image.Image:
    if image.dtype != np.uint8:
        raise UserError(f"{transform_name} works on bytes; put it before NormalizeImage")
    return Image.fromarray(image)


def _around(centre: float, floor: float) -> BeforeValidator:
    def widen(given: Any) -> Any:
        if type(given) not in (int, float):
            return given
        if given < 0:
            raise ValueError(f"should be at least 0, not {given}")
        return max(centre - given, floor), centre + given

    return BeforeValidator(widen)


_Turn = Annotated[float, Field(ge=-0.5, le=0.5)]
_Factors = Annotated[tuple[Amount, Amount], _around(1, floor=0)]


@TRANSFORMS.register
class ColorJitter(Transform):
    """With chance `prob`, four changes in random order. Each takes a range, or its half-width."""

    brightness: _Factors = (1, 1)
    contrast: _Factors = (1, 1)
    saturation: _Factors = (1, 1)
    hue: Annotated[tuple[_Turn, _Turn], _around(0, floor=-0.5)] = (0, 0)
    prob: Amount = 1

    def apply(self, image: np.ndarray, random: np.random.Generator) -> np.ndarray:
        picture = to_pillow(image, self.name)
        if random.random() >= self.prob:
            return image
        enhancers = (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color)
        ranges = (self.brightness, self.contrast, self.saturation, self.hue)
        for index in random.permutation(4):
            amount = between(*ranges[index], random.random())
            if index < len(enhancers):
                picture = enhancers[index](picture).enhance(amount)
            elif amount:
                hue, *others = picture.convert("HSV").split()
                turned = hue.point(np.roll(np.arange(256), -int(amount * 255)).tolist())
                picture = Image.merge("HSV", [turned, *others]).convert("RGB")
        return np.asarray(picture)
