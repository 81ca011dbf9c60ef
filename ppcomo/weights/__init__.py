"""Weights files: safe reading, strict loading, and conversion between frameworks."""

from ppcomo.weights.loading import load_weights, save_weights

__all__ = ["load_weights", "save_weights"]
