"""Transforms that mix the images of a batch, and their labels with them."""

import numpy as np
from pydantic import PositiveFloat, model_validator

from ppcomo.data.transform import BATCH_TRANSFORMS, BatchTransform, box_around
from ppcomo.utils.settings import Fraction


@BATCH_TRANSFORMS.register
class MixupOperator(BatchTransform):
    """Blends each image with another of the batch, in a share drawn from Beta(alpha, alpha)."""

    alpha: PositiveFloat = 1.0

    def __call__(
        self, images: np.ndarray, targets: np.ndarray, random: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        partners = random.permutation(len(images))
        share = np.float32(random.beta(self.alpha, self.alpha))
        return (
            share * images + (1 - share) * images[partners],
            share * targets + (1 - share) * targets[partners],
        )


@BATCH_TRANSFORMS.register
class CutmixOperator(BatchTransform):
    """Pastes one box from another image of the batch. The labels mix as the areas do."""

    alpha: PositiveFloat = 0.2

    def __call__(
        self, images: np.ndarray, targets: np.ndarray, random: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        count, height, width, _ = images.shape
        partners = random.permutation(count)
        side = np.sqrt(1 - random.beta(self.alpha, self.alpha))
        rows, columns = box_around(random, (height, width), (int(height * side), int(width * side)))
        mixed, patches = images.copy(), images[partners, rows, columns]
        mixed[:, rows, columns] = patches
        share = np.float32(patches.shape[1] * patches.shape[2] / (height * width))
        return mixed, (1 - share) * targets + share * targets[partners]


class SampledMixup(MixupOperator):
    prob: Fraction


class SampledCutmix(CutmixOperator):
    prob: Fraction


@BATCH_TRANSFORMS.register
class OpSampler(BatchTransform):
    """Mixes each batch with one of the two, by their `prob`, or with neither."""

    MixupOperator: SampledMixup | None = None
    CutmixOperator: SampledCutmix | None = None

    @model_validator(mode="after")
    def _at_most_certain(self) -> "OpSampler":
        if sum(mix.prob for _, mix in self if mix) > 1 + 1e-9:
            raise ValueError("has operators whose `prob` add up to more than 1")
        return self

    def __call__(
        self, images: np.ndarray, targets: np.ndarray, random: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        draw = random.random()
        for _, mix in self:
            if mix and (draw := draw - mix.prob) < 0:
                return mix(images, targets, random)
        return images, targets
