"""Bringing 16-bit and floating-point images to 8 bits, on one scale for a whole data set."""

from collections.abc import Iterable
from functools import lru_cache
from itertools import pairwise
from typing import Annotated

import numpy as np
from pydantic import AfterValidator, Field

KNOTS = 65
SAMPLES_AN_IMAGE = 20_000


def _rising(levels: tuple[float, ...]) -> tuple[float, ...]:
    if any(low >= high for low, high in pairwise(levels)):
        raise ValueError("should rise from the value that is black to the one that is white")
    return levels


Levels = Annotated[tuple[float, ...], Field(min_length=2), AfterValidator(_rising)]
"""The stored values that become evenly spaced greys, from black to white."""


def to_bytes(samples: np.ndarray, levels: Levels | None) -> np.ndarray:
    """Without `levels`, as a viewer would. NaN is black."""
    if levels and samples.dtype == np.uint16:
        return _table(levels)[samples]
    if levels:
        greys = np.interp(samples, levels, np.linspace(0, 255, len(levels)))
    else:
        white = 65535 if samples.dtype.kind != "f" else 1 if np.nanmax(samples) <= 1 else 255
        greys = samples.astype(np.float32) * (255 / white)
    return np.nan_to_num(greys).round().clip(0, 255).astype(np.uint8)


@lru_cache(4)
def _table(levels: Levels) -> np.ndarray:
    return to_bytes(np.arange(2**16), levels)


def fit_levels(images: Iterable[np.ndarray]) -> Levels | None:
    """A scale that keeps these images' contrast, and the order of their brightness."""
    random = np.random.default_rng(0)
    samples, ends = [], []
    for image in images:
        if len(values := image[np.isfinite(image)]):
            samples.append(random.choice(values, SAMPLES_AN_IMAGE).astype(np.float64))
            ends += [float(values.min()), float(values.max())]
    if not samples or (low := min(ends)) == (high := max(ends)):
        return None
    contrast = np.median([np.ptp(np.quantile(it, [0.01, 0.99])) for it in samples])
    for white in (1.0, 255.0, 65535.0):
        if low >= 0 and high <= white <= 4 * contrast:  # Ordinary pictures, which fill their type.
            return 0.0, white
    # Half of the greys go where the values are dense, so that a hot pixel can't flatten the
    # rest; half are spread evenly, so that rare values stay apart.
    values, counts = np.unique(np.concatenate([*samples, ends]), return_counts=True)
    below = np.cumsum(counts) - counts / 2
    shares = (below - below[0]) / np.ptp(below) + (values - low) / (high - low)
    return tuple(np.unique(np.interp(np.linspace(0, 2, KNOTS), shares, values)).tolist())
