"""The exponential moving average of a model's weights."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from ppcomo.config.schema import Ema
from ppcomo.models.frameworks import framework_of
from ppcomo.weights.layout import Arrays

PREFIXES = _UNAVERAGED, _STEPS = "unaveraged/", "averaged_steps"
"""Of its keys in the training state."""

Lerp = Callable[[list[tuple[Any, Any]], float], None]
"""Moves the first tensor of each pair towards the second, at a decay."""


class MovingAverage:
    """`model` is the average of `trained`. The layers named in `frozen` stay as they are."""

    def __init__(self, settings: Ema, trained: Any, frozen: list[str], lerp: Lerp) -> None:
        self.model = copy.deepcopy(trained)
        self._settings, self._trained, self._lerp = settings, trained, lerp
        self._steps = 0
        # Blending a weight with itself would still round it.
        skipped = tuple(f"{name}." for name in frozen)
        saved = trained.state_dict()
        self._names = [k for k in _tensors(trained) if k in saved and not k.startswith(skipped)]

    def update(self) -> None:
        averages, currents = _tensors(self.model), _tensors(self._trained)
        pairs = [(averages[name], currents[name]) for name in self._names]
        self._lerp(pairs, self._settings.decay_at(self._steps))
        self._steps += 1

    def state(self) -> Arrays:
        weights = framework_of(self._trained).get_weights(self._trained)
        return {_UNAVERAGED + k: it for k, it in weights.items()} | {_STEPS: np.array(self._steps)}

    def set_state(self, state: Arrays) -> None:
        weights = {
            key.removeprefix(_UNAVERAGED): array
            for key, array in state.items()
            if key.startswith(_UNAVERAGED)
        }
        framework_of(self._trained).set_weights(self._trained, weights)
        # A checkpoint of 0.2.0 has no count, and a warm-up now would wipe out its average.
        self._steps = int(state.get(_STEPS, 2**62))


def _tensors(model: Any) -> dict[str, Any]:
    """Each once, whereas `state_dict` has a shared one under each of its names."""
    return dict([*model.named_parameters(), *model.named_buffers()])
