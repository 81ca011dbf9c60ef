"""Cross-entropy. Smoothing, mixing and class weights all go into its targets."""

from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from ppcomo.loss import LOSSES, Loss
from ppcomo.utils.errors import UserError
from ppcomo.utils.settings import Amount, Fraction


@LOSSES.register
class CELoss(Loss):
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

    def __call__(self, logits: Any, targets: Any, xp: Any) -> Any:
        return -targets * xp.log_softmax(logits)
