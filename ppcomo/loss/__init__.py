"""Losses. Each is written once, and runs in Paddle, in PyTorch and, for the scores, in numpy."""

from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from ppcomo.utils.arrays import log_softmax
from ppcomo.utils.errors import UserError
from ppcomo.utils.registry import Component, Components


@dataclass(frozen=True)
class Operations:
    """A loss's `xp`: the module numpy, paddle or torch, with a `log_softmax` over the classes."""

    module: ModuleType
    over_last_axis: Callable[[Any], Any]

    def log_softmax(self, logits: Any, axis: int = -1) -> Any:
        if axis not in (-1, logits.ndim - 1):
            raise UserError(f"xp.log_softmax is over the classes, the last axis, not axis {axis}")
        return self.over_last_axis(logits)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and not hasattr(self.module, name):
            raise UserError(
                f"{self.module.__name__} has no {name}. A loss runs in the backend and in numpy, "
                "so it can use only what both spell alike, and xp.log_softmax."
            )
        return getattr(self.module, name)


class Loss(Component):
    def __call__(self, logits: Any, targets: Any, xp: Any) -> Any:
        """Each image's loss, or a row of terms that add up to it. Both inputs are N x classes."""
        raise NotImplementedError

    def for_labels(self, labels: np.ndarray, class_num: int) -> "Loss":
        """A copy with whatever depends on the data set's labels worked out."""
        return self

    def targets(self, shares: np.ndarray) -> np.ndarray:
        """From each image's share of each class, which is one-hot unless images were mixed."""
        return shares

    def terms(self, logits: Any, targets: Any, xp: Operations) -> Any:
        terms = self(logits, targets, xp)
        if list(getattr(terms, "shape", ())[:1]) != [len(logits)]:
            raise UserError(f"{self.name} should return a loss for each image, not their mean")
        return terms

    def total(self, logits: np.ndarray, targets: np.ndarray) -> float:
        """The sum over the images. It is left to the caller to notice NaN."""
        with np.errstate(all="ignore"):
            terms = self.terms(logits, targets, Operations(np, log_softmax))
            return float(terms.sum(dtype=np.float64))


LOSSES = Components("loss", __name__, Loss, ["__call__", "targets"])
