"""Outputs of their own for mirrored images, so that a flip can never change a label.

In training the last linear layer is twice as wide. An image as it is trains the first half, which
alone is scored and saved; a mirrored one trains the second. The layers below learn from both.
"""

from dataclasses import dataclass

import numpy as np

from ppcomo.weights.layout import Arrays

_PREFIX = "mirrored/"


@dataclass(frozen=True)
class MirrorHead:
    keys: list[str]
    """Of the layer's weight and bias, whose last axis is the outputs."""

    def split(self, weights: Arrays) -> tuple[Arrays, Arrays]:
        """The weights of the network as the config describes it, and the second half."""
        halves = {key: np.split(weights[key], 2, axis=-1) for key in self.keys}
        first = {key: half.copy() for key, (half, _) in halves.items()}
        return weights | first, {_PREFIX + key: half.copy() for key, (_, half) in halves.items()}

    def join(self, weights: Arrays, state: Arrays) -> Arrays:
        """Undo `split`, taking the second half out of `state`."""
        return weights | {
            key: np.concatenate([weights[key], state.pop(_PREFIX + key)], axis=-1)
            for key in self.keys
        }


def targets_by_half(targets: np.ndarray, mirrored: np.ndarray) -> np.ndarray:
    """Two rows an image, each with a softmax of its own. The other half's row is zero."""
    rows = np.zeros((len(targets), 2, targets.shape[1]), targets.dtype)
    rows[np.arange(len(targets)), mirrored.astype(int)] = targets
    return rows


def own_half(logits: np.ndarray, mirrored: np.ndarray) -> np.ndarray:
    return logits.reshape(len(logits), 2, -1)[np.arange(len(logits)), mirrored.astype(int)]
