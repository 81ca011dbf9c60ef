"""Muon's step for convolution filters, in operations that Paddle and PyTorch spell alike."""

from dataclasses import dataclass
from types import ModuleType
from typing import Any

from ppcomo.config import Config
from ppcomo.models.frameworks import framework_of
from ppcomo.optimizer import Muon
from ppcomo.utils.errors import UserError

PREFIX = "muon/"
"""Of the velocities' keys in the training state."""

QUINTIC = 3.4445, -4.7750, 2.0315
"""Keller Jordan's coefficients: they lift small singular values fastest, to between 0.7 and 1.2."""
ITERATIONS = 5


@dataclass
class Filters:
    """A convolution's weight. That of Paddle's COMO holds `splits` matrices; the rest, one."""

    weight: Any
    splits: int = 1
    groups: int = 1


class FilterMuon:
    """`xp` is the module `paddle` or `torch`. `velocities` is all of the state."""

    def __init__(self, settings: Muon, filters: dict[str, Filters], xp: ModuleType) -> None:
        self._settings, self._filters, self._xp = settings, filters, xp
        self.velocities = {name: xp.zeros_like(it.weight) for name, it in filters.items()}

    def step(self, lr: float) -> None:
        settings = self._settings
        lr *= settings.filter_lr_scale
        with self._xp.no_grad():
            for name, filters in self._filters.items():
                weight, gradient = filters.weight, filters.weight.grad
                if gradient is None:
                    continue
                update = self.velocities[name] = (
                    settings.momentum * self.velocities[name] + gradient
                )
                if settings.use_nesterov:
                    update = gradient + settings.momentum * update
                update = self._orthogonal_by_split(update, filters)
                decay = 0.0 if settings.exempts(name) else settings.filter_weight_decay
                weight.subtract_(lr * (update + decay * weight))

    def _orthogonal_by_split(self, update: Any, filters: Filters) -> Any:
        xp, splits, groups = self._xp, filters.splits, filters.groups
        rows = update.shape[0] // splits
        by_split = xp.moveaxis(update.reshape([groups, splits, -1]), 0, 1)
        matrices = orthogonalise(by_split.reshape([splits, rows, -1]), xp)
        # A tall matrix has short rows; this gives every filter a step of the same length.
        matrices = matrices * max(1, rows / matrices.shape[2]) ** 0.5
        return xp.moveaxis(matrices.reshape([splits, groups, -1]), 0, 1).reshape(update.shape)


def muon_for(
    config: Config, model: Any, parameters: dict[str, Any], xp: ModuleType
) -> FilterMuon | None:
    """If the config asks for Muon, its step for the filters among `parameters`."""
    if not isinstance(config.Optimizer, Muon):
        return None
    if config.AMP.precision(training=True) == "float16":
        raise UserError("Muon can't follow float16's loss scaling; use bfloat16, or no AMP")
    layouts = framework_of(model).como_layers(model)
    filters = {
        name: Filters(weight, *layouts.get(name.removesuffix(".conv.weight"), ()))
        for name, weight in parameters.items()
        if weight.ndim == 4
    }
    return FilterMuon(config.Optimizer, filters, xp)


def orthogonalise(matrices: Any, xp: ModuleType) -> Any:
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
