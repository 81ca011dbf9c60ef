"""From bytes to the numbers that a network reads."""

from collections.abc import Iterable
from typing import Annotated, Literal

import cv2
import numpy as np
from pydantic import PositiveFloat

from ppcomo.data.images import Decoding
from ppcomo.data.levels import Levels
from ppcomo.data.rng import BatchRng
from ppcomo.data.transform import QUOTIENT, TRANSFORMS, Transform
from ppcomo.utils.settings import Count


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
