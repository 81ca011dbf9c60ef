"""Gradient clipping, in operations that Paddle and PyTorch spell alike."""

import re
from collections import defaultdict
from typing import Any

from ppcomo.optimizer import Optimizer, Parameter


def clip_gradients(settings: Optimizer, parameters: list[Parameter], xp: Any) -> None:
    """`clip_norm` limits each gradient, as in PaddleClas; then `clip_global_norm` all as one."""
    by_weight = defaultdict(list)
    for it in parameters:
        if it.weight.grad is not None:  # PyTorch's splits count together, as Paddle's one weight.
            by_weight[re.sub(r"splits\.\d+\.", "", it.name)].append(it.weight.grad)
    for gradients in by_weight.values() if settings.clip_norm else ():
        _clip(gradients, settings.clip_norm, xp)
    if settings.clip_global_norm and by_weight:
        _clip([it for some in by_weight.values() for it in some], settings.clip_global_norm, xp)


def _clip(gradients: list[Any], limit: float | None, xp: Any) -> None:
    norm = xp.stack([(it * it).sum() for it in gradients]).sum().sqrt()
    scale = limit / norm.clip(min=limit)
    for gradient in gradients:
        gradient.multiply_(scale)
