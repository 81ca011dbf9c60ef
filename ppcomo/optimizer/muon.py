"""Muon: momentum, but the step of each convolution's filters is first made orthogonal."""

from typing import Any

from ppcomo.optimizer import OPTIMIZERS, Parameter
from ppcomo.optimizer.sgd import Momentum
from ppcomo.utils.settings import Amount

QUINTIC = 3.4445, -4.7750, 2.0315
"""Keller Jordan's coefficients: they lift small singular values fastest, to between 0.7 and 1.2."""
ITERATIONS = 5


@OPTIMIZERS.register
class Muon(Momentum):
    use_nesterov: bool = True
    filter_lr_scale: Amount = 0.2
    filter_weight_decay: Amount = 0.1

    def updates(self, parameter: Parameter) -> bool:
        return parameter.weight.ndim == 4

    def update(self, parameter: Parameter, lr: float, xp: Any) -> Any:
        weight, gradient, state = parameter.weight, parameter.weight.grad, parameter.state
        step = state["muon"] = self.momentum * state.get("muon", 0) + gradient
        if self.use_nesterov:
            step = gradient + self.momentum * step
        step = _orthogonal_by_split(step, parameter.splits, parameter.groups, xp)
        decay = 0.0 if self.exempts(parameter.name) else self.filter_weight_decay
        return lr * self.filter_lr_scale * (step + decay * weight)


def _orthogonal_by_split(step: Any, splits: int, groups: int, xp: Any) -> Any:
    rows = step.shape[0] // splits
    by_split = xp.moveaxis(step.reshape([groups, splits, -1]), 0, 1)
    matrices = orthogonalise(by_split.reshape([splits, rows, -1]), xp)
    # A tall matrix has short rows; this gives every filter a step of the same length.
    matrices = matrices * max(1, rows / matrices.shape[2]) ** 0.5
    return xp.moveaxis(matrices.reshape([splits, groups, -1]), 0, 1).reshape(step.shape)


def orthogonalise(matrices: Any, xp: Any) -> Any:
    """Each of a stack of float32 matrices, with its singular values brought near to 1.

    Newton-Schulz iteration multiplies X by polynomials in X X'. They are gathered on that small
    square matrix here and applied once, which takes under half the work for 3x3 filters.
    """
    transposed = xp.moveaxis(matrices, 1, 2)
    is_wide = matrices.shape[1] <= matrices.shape[2]
    gram = matrices @ transposed if is_wide else transposed @ matrices
    identity = xp.diag(xp.ones_like(gram[0, 0]))
    squared_norms = (gram * identity).sum([1, 2]).reshape([-1, 1, 1]) + 1e-30
    gram, product = gram / squared_norms, identity / squared_norms**0.5
    a, b, c = QUINTIC
    for left in reversed(range(ITERATIONS)):
        factor = a * identity + gram @ (b * identity + c * gram)
        product = factor @ product
        if left:
            gram = factor @ gram @ factor
    return product @ matrices if is_wide else matrices @ product
