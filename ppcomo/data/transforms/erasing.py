"""Transforms that hide a part of each image."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, PositiveFloat, model_validator

from ppcomo.data.transform import (
    QUOTIENT,
    TRANSFORMS,
    Colour,
    Level,
    Transform,
    between,
    box_around,
)
from ppcomo.utils.settings import Count, Fraction


@TRANSFORMS.register
class Cutout(Transform):
    """Fills `n_holes` squares of side `length`, which may reach over the edge."""

    n_holes: Count = Field(default=1, le=1000)
    length: Count = 112
    fill_value: Level | Colour | Literal["random"] = 0

    @model_validator(mode="before")
    @classmethod
    def _none_is_random(cls, given: Any) -> Any:
        """PaddleClas's word for a random colour is `none`."""
        is_none = isinstance(given, Mapping) and given.get("fill_value", 0) is None
        return {**given, "fill_value": "random"} if is_none else given

    def apply(self, image: np.ndarray, random: np.random.Generator) -> np.ndarray:
        image = image.copy()
        for _ in range(self.n_holes):
            box = box_around(random, image.shape[:2], (self.length, self.length))
            image[box] = (
                random.integers(256, size=3) if self.fill_value == "random" else self.fill_value
            )
        return image


@TRANSFORMS.register
class RandomErasing(Transform):
    """With chance `EPSILON`, fills a box of `sl` to `sh` of the area and aspect `r1` to 1/`r1`.

    `mode` picks the filling: `mean`, one normal draw for each channel, or one for each value.
    """

    EPSILON: Annotated[Fraction, QUOTIENT] = 0.5
    sl: Annotated[Fraction, QUOTIENT] = 0.02
    sh: Annotated[Fraction, QUOTIENT] = 0.4
    r1: Annotated[PositiveFloat, QUOTIENT] = 0.3
    mean: tuple[float, float, float] = (0.0, 0.0, 0.0)
    attempt: Count = Field(default=100, le=1000)
    use_log_aspect: bool = False
    mode: Literal["const", "rand", "pixel"] = "const"

    def apply(self, image: np.ndarray, random: np.random.Generator) -> np.ndarray:
        height, width, _ = image.shape
        for _ in range(self.attempt if random.random() < self.EPSILON else 0):
            extent, shape = random.random(2).tolist()
            area = height * width * between(self.sl, self.sh, extent)
            aspect = between(self.r1, 1 / self.r1, shape, log=self.use_log_aspect)
            rows, columns = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
            if rows < height and columns < width:
                top, left = random.integers([height - rows + 1, width - columns + 1])
                noise = 3 if self.mode == "rand" else (rows, columns, 3)
                filling = self.mean if self.mode == "const" else random.standard_normal(noise)
                image = image.copy()
                image[top : top + rows, left : left + columns] = np.asarray(filling)
                break
        return image
