"""The loss. Whatever shapes it goes into the targets, so a backend knows one formula:

loss = -sum(targets * log_softmax(logits)) / images
"""

from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from ppcomo.utils.components import CheckedComponents, Component
from ppcomo.utils.errors import UserError
from ppcomo.utils.settings import Amount, Fraction


def _only_shapes_targets(kind: type) -> bool:
    if not issubclass(kind, CELoss) or any(it in dir(kind) for it in ("forward", "__call__")):
        return False
    ours = kind.targets is CELoss.targets and kind.for_labels is CELoss.for_labels
    return kind is CELoss or not ours


LOSSES = CheckedComponents(
    "loss",
    __name__,
    _only_shapes_targets,
    "the backends compute cross-entropy alone, so a loss must be a subclass of CELoss that "
    "overrides `targets` and has no `forward` or `__call__`",
)


@LOSSES.register
class CELoss(Component):
    """Cross-entropy, with label smoothing of `epsilon`."""

    weight: Amount = 1.0
    epsilon: Fraction = 0.0
    class_weights: Annotated[list[Amount], Field(min_length=1)] | Literal["balanced"] | None = None

    def for_labels(self, labels: np.ndarray, class_num: int) -> "CELoss":
        """With `balanced` worked out: each class weighs the same, and the mean image 1."""
        if self.class_weights == "balanced":
            counts = np.bincount(labels, minlength=class_num)
            weights = len(labels) / np.count_nonzero(counts) / np.where(counts, counts, np.inf)
            return self.model_copy(update={"class_weights": weights.tolist()})
        if self.class_weights and len(self.class_weights) != class_num:
            count = len(self.class_weights)
            raise UserError(f"CELoss.class_weights has {count} items, for {class_num} classes")
        return self

    def targets(self, shares: np.ndarray) -> np.ndarray:
        weights = np.float32(self.weight)
        if self.class_weights:
            # By the image's class, so that smoothing doesn't favour the rare ones.
            weights = weights * (shares * np.array(self.class_weights, np.float32)).sum(1)[:, None]
        return (shares * (1 - self.epsilon) + self.epsilon / shares.shape[1]) * weights
