"""Transforms that mix the images of a batch, and their labels with them."""

import numpy as np
from pydantic import PositiveFloat

from ppcomo.data.transform import BATCH_TRANSFORMS, BatchTransform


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
