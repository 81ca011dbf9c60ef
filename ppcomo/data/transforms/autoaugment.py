"""AutoAugment and RandAugment: random operations of Pillow's on each image."""

import numpy as np
from PIL import Image, ImageEnhance, ImageOps
from pydantic import Field

from ppcomo.data.transform import TRANSFORMS, Colour, Transform
from ppcomo.data.transforms.pixels import to_pillow
from ppcomo.utils.settings import Amount, Whole

_ENHANCERS = {
    "color": ImageEnhance.Color,
    "contrast": ImageEnhance.Contrast,
    "sharpness": ImageEnhance.Sharpness,
    "brightness": ImageEnhance.Brightness,
}
OPERATIONS = (
    *("shearX", "shearY", "translateX", "translateY", "rotate", "posterize", "solarize"),
    *("autocontrast", "equalize", "invert", *_ENHANCERS),
)
# The ImageNet policy of Cubuk et al. (2019): pairs of (operation, chance, magnitude out of 9).
IMAGENET_POLICY = (
    (("posterize", 0.4, 8), ("rotate", 0.6, 9)),
    (("solarize", 0.6, 5), ("autocontrast", 0.6, 5)),
    (("equalize", 0.8, 8), ("equalize", 0.6, 3)),
    (("posterize", 0.6, 7), ("posterize", 0.6, 6)),
    (("equalize", 0.4, 7), ("solarize", 0.2, 4)),
    (("equalize", 0.4, 4), ("rotate", 0.8, 8)),
    (("solarize", 0.6, 3), ("equalize", 0.6, 7)),
    (("posterize", 0.8, 5), ("equalize", 1.0, 2)),
    (("rotate", 0.2, 3), ("solarize", 0.6, 8)),
    (("equalize", 0.6, 8), ("posterize", 0.4, 6)),
    (("rotate", 0.8, 8), ("color", 0.4, 0)),
    (("rotate", 0.4, 9), ("equalize", 0.6, 2)),
    (("equalize", 0.0, 7), ("equalize", 0.8, 8)),
    (("invert", 0.6, 4), ("equalize", 1.0, 8)),
    (("color", 0.6, 4), ("contrast", 1.0, 8)),
    (("rotate", 0.8, 8), ("color", 1.0, 2)),
    (("color", 0.8, 8), ("solarize", 0.8, 7)),
    (("sharpness", 0.4, 7), ("invert", 0.6, 8)),
    (("shearX", 0.6, 5), ("equalize", 1.0, 9)),
    (("color", 0.4, 0), ("equalize", 0.6, 3)),
    (("equalize", 0.4, 7), ("solarize", 0.2, 4)),
    (("solarize", 0.6, 5), ("autocontrast", 0.6, 5)),
    (("invert", 0.6, 4), ("equalize", 1.0, 8)),
    (("color", 0.6, 4), ("contrast", 1.0, 8)),
    (("equalize", 0.8, 8), ("equalize", 0.6, 3)),
)


class _Policy(Transform):
    fillcolor: Colour = (128, 128, 128)

    def operate(self, picture: Image.Image, name: str, level: float, sign: int) -> Image.Image:
        """One operation, at a `level` from 0 to 1. As in PaddleClas, rotation takes no sign."""
        shear, shift = sign * 0.3 * level, sign * 150 / 331 * level
        matrices = {
            "shearX": (1, shear, 0, 0, 1, 0),
            "shearY": (1, 0, 0, shear, 1, 0),
            "translateX": (1, 0, shift * picture.width, 0, 1, 0),
            "translateY": (1, 0, 0, 0, 1, shift * picture.height),
        }
        if name in matrices:
            resample = Image.Resampling["BICUBIC" if name.startswith("shear") else "NEAREST"]
            affine = Image.Transform.AFFINE, matrices[name], resample
            return picture.transform(picture.size, *affine, fillcolor=self.fillcolor)
        if name in _ENHANCERS:
            return _ENHANCERS[name](picture).enhance(1 + sign * 0.9 * level)
        if name == "rotate":
            return picture.rotate(30 * level, fillcolor=self.fillcolor)
        if name in ("posterize", "solarize"):
            return getattr(ImageOps, name)(picture, self.limits(level)[name])
        return getattr(ImageOps, name)(picture)

    def limits(self, level: float) -> dict[str, float]:
        """The bits that `posterize` keeps, and the value from which `solarize` inverts."""
        raise NotImplementedError


def _sign(random: np.random.Generator) -> int:
    return 1 if random.random() < 0.5 else -1


@TRANSFORMS.register
class AutoAugment(_Policy):
    """One of the 25 pairs of operations of the ImageNet policy."""

    def limits(self, level: float) -> dict[str, float]:
        return {"posterize": round(8 - 4 * level), "solarize": 256 * (1 - level)}

    def apply(self, image: np.ndarray, random: np.random.Generator) -> np.ndarray:
        picture = to_pillow(image, self.name)
        for name, chance, magnitude in IMAGENET_POLICY[random.integers(len(IMAGENET_POLICY))]:
            if random.random() < chance:
                picture = self.operate(picture, name, magnitude / 9, _sign(random))
        return np.asarray(picture)


@TRANSFORMS.register
class RandAugment(_Policy):
    """`num_layers` operations, drawn evenly, at a `magnitude` out of 10."""

    num_layers: Whole = Field(default=2, le=100)
    magnitude: Amount = Field(default=5, le=20)

    def limits(self, level: float) -> dict[str, float]:
        """As in PaddleClas, these two grow milder with the magnitude."""
        return {"posterize": max(int(4 * level), 1), "solarize": 256 * level}

    def apply(self, image: np.ndarray, random: np.random.Generator) -> np.ndarray:
        picture = to_pillow(image, self.name)
        for index in random.integers(len(OPERATIONS), size=self.num_layers):
            picture = self.operate(picture, OPERATIONS[index], self.magnitude / 10, _sign(random))
        return np.asarray(picture)
