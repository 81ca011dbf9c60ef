"""The loss. Whatever shapes it goes into the targets, so a backend knows one formula:

loss = -sum(targets * log_softmax(logits)) / images
"""

import numpy as np

from ppcomo.components import Component, Components
from ppcomo.settings import Amount, Fraction

LOSSES = Components("loss", __name__)


@LOSSES.register
class CELoss(Component):
    """Cross-entropy, with label smoothing of `epsilon`."""

    weight: Amount = 1.0
    epsilon: Fraction = 0.0

    def targets(self, shares: np.ndarray) -> np.ndarray:
        smooth = shares * (1 - self.epsilon) + self.epsilon / shares.shape[1]
        return smooth * self.weight


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
