"""Outputs of their own for mirrored images, so that a flip can never change a label.

In training the last linear layer is twice as wide. An image as it is trains the first half, which
alone is scored and saved; a mirrored one trains the second. The layers below learn from both.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppcomo.models.frameworks import framework_of
from ppcomo.weights.layout import Arrays

PREFIX = "mirrored/"
"""Of the second half's keys in the training state."""


@dataclass(frozen=True)
class MirrorHead:
    keys: list[str]
    """Of the layer's weight and bias, whose last axis is the outputs."""

    def split(self, weights: Arrays) -> tuple[Arrays, Arrays]:
        """The weights of the network as the config describes it, and the second half."""
        halves = {key: np.split(weights[key], 2, axis=-1) for key in self.keys}
        first = {key: half.copy() for key, (half, _) in halves.items()}
        return weights | first, {PREFIX + key: half.copy() for key, (_, half) in halves.items()}

    def join(self, weights: Arrays, state: Arrays) -> Arrays:
        """Undo `split`."""
        return weights | _side_by_side(weights, {key: state[PREFIX + key] for key in self.keys})


def add_mirror_head(
    model: Any,
    linear_layers: Iterable[Any],
    doubled: Callable[[Any], Any],
    logits: Callable[[], np.ndarray],
) -> MirrorHead | None:
    """Double the one of `linear_layers` that gives the logits, if one does.

    `doubled` makes a parameter with twice the outputs, and `logits` runs the model on fixed images.
    """
    framework = framework_of(model)
    weights = framework.get_weights(model)
    for layer in linear_layers:
        parameters = dict(layer.named_parameters())
        if _doubles_the_logits(model, layer, doubled, logits):
            wide = framework.get_weights(model)
            keys = [key for key, array in weights.items() if array.shape != wide[key].shape]
            framework.set_weights(model, weights | {key: np.tile(weights[key], 2) for key in keys})
            return MirrorHead(keys)
        for name, parameter in parameters.items():
            setattr(layer, name, parameter)
        framework.set_weights(model, weights)
    return None


def _doubles_the_logits(
    model: Any, layer: Any, doubled: Callable[[Any], Any], logits: Callable[[], np.ndarray]
) -> bool:
    """Double `layer`, and see whether each half alone decides its half of the logits.

    The trial is on random weights, which it leaves behind: equal or zero halves would hide mixing.
    """
    framework, random = framework_of(model), np.random.default_rng(0)
    own = framework.get_weights(layer)
    halves, alone = [], []
    model.eval()
    for _ in range(2):
        halves.append({key: random.standard_normal(it.shape) for key, it in own.items()})
        framework.set_weights(layer, halves[-1])
        alone.append(logits())
    wanted = np.concatenate(alone, axis=-1)
    for name, parameter in list(layer.named_parameters()):
        setattr(layer, name, doubled(parameter))
    framework.set_weights(layer, _side_by_side(*halves))
    try:
        found = logits()
        model.train()  # A user's network may take another path then.
        fits = found.shape == logits().shape == wanted.shape
    except Exception:  # The user's own forward may fail on the wider layer in any way.
        return False
    return fits and np.allclose(found, wanted, atol=0.02 * np.abs(wanted).max())  # For bfloat16.


def _side_by_side(first: Arrays, second: Arrays) -> Arrays:
    return {key: np.concatenate([first[key], half], axis=-1) for key, half in second.items()}
