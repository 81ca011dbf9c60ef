"""Precise batch norm: statistics that belong to the present weights, in place of lagging ones."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np


def average_statistics(
    norms: list[Any],
    batches: Iterable[np.ndarray],
    forward: Callable[[np.ndarray], object],
    momentum_name: str,
    momentum_for: Callable[[float], float],
) -> None:
    """Set the statistics of `norms`, in a model in evaluation mode, to their means over `batches`.

    A batch counts by its images. `momentum_for` gives a batch that share of the statistics.
    """
    momenta, seen = [getattr(norm, momentum_name) for norm in norms], 0
    try:
        for images in filter(len, batches):
            seen += len(images)
            for norm in norms:
                norm.training = True
                setattr(norm, momentum_name, momentum_for(len(images) / seen))
            forward(images)
    finally:
        for norm, momentum in zip(norms, momenta, strict=True):
            norm.training = False
            setattr(norm, momentum_name, momentum)
