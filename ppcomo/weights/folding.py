"""A convolution and its batch norm, as the one convolution that they are in evaluation."""

import numpy as np

from ppcomo.weights.layout import Arrays

NORM_KEYS = ("bn.weight", "bn.bias", "bn._mean", "bn._variance")


def folded(unit: Arrays, epsilon: float = 1e-5) -> Arrays:
    """`conv.weight` and `conv.bias`, from a unit's `conv.*` and `bn.*`."""
    filters = unit["conv.weight"]
    gain, shift, mean, variance = (unit[key].astype(np.float64) for key in NORM_KEYS)
    scale = gain / np.sqrt(variance + epsilon)
    return {
        "conv.weight": (filters * scale[:, None, None, None]).astype(filters.dtype),
        "conv.bias": (shift + (unit.get("conv.bias", 0) - mean) * scale).astype(filters.dtype),
    }
