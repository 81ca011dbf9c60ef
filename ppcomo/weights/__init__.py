"""Weights files: safe reading, and conversion between layouts."""
