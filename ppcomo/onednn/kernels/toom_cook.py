"""The matrices of Winograd's convolutions (Lavin and Gray, arXiv:1509.09308).

Along one axis, a tile of outputs is `result @ ((filters @ taps) * (data @ inputs))`. Four outputs
of three taps take 6 products instead of 12, so a 4 x 4 tile takes 36 instead of 144. A stride
splits the taps into phases, which are small convolutions of their own.
"""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple, TypeAlias

import numpy as np

Matrix: TypeAlias = tuple[tuple[float, ...], ...]
KERNEL, PADDING = 3, 1
POINTS = (0, 1, -1, 2, -2)


class Algorithm(NamedTuple):
    """Its tiles read inputs from `-padding` on, and lie `step` inputs apart."""

    data: Matrix
    filters: Matrix
    result: Matrix
    step: int
    padding: int

    @property
    def planes(self) -> int:
        """The products in a two-dimensional tile."""
        return len(self.data) ** 2


class Phase(NamedTuple):
    """outputs[i] += the sum over j of taps[j] * inputs[i + j], each given by its indices."""

    inputs: Sequence[int]
    taps: Sequence[int]
    outputs: Sequence[int]


@cache
def forward(tile: int, stride: int) -> Algorithm:
    """For `tile` outputs at a time."""
    phases = []
    for first in range(stride):
        taps = range(first, KERNEL, stride)
        inputs = [first - PADDING + stride * i for i in range(tile + len(taps) - 1)]
        phases.append(Phase(inputs, taps, range(tile)))
    return _combine(phases, tile * stride)


@cache
def backward(tile: int, stride: int) -> Algorithm:
    """For the gradient of `tile * stride` inputs at a time, from that of the outputs."""
    phases = []
    for first in range(stride):
        taps = range((first + PADDING) % stride, KERNEL, stride)[::-1]
        start = (first + PADDING - taps[0]) // stride
        inputs = range(start, start + tile + len(taps) - 1)
        phases.append(Phase(inputs, taps, range(first, tile * stride, stride)))
    return _combine(phases, tile)


def transpose(matrix: Matrix) -> Matrix:
    return tuple(zip(*matrix, strict=True))


def _combine(phases: list[Phase], step: int) -> Algorithm:
    """One algorithm that takes the products of all the phases."""
    blocks = zip(*(_toom_cook(len(it.outputs), len(it.taps)) for it in phases), strict=True)
    data, filters, result = map(_stack, blocks, zip(*phases, strict=True))
    padding = -min(it.inputs[0] for it in phases)
    return Algorithm(data, filters, transpose(result), step, padding)


def _stack(blocks: Iterable[np.ndarray], columns: Sequence[Sequence[int]]) -> Matrix:
    """The blocks one below the other, each spread over its own columns."""
    used = [column for some in columns for column in some]
    rows = (
        dict(zip(some, row, strict=True))
        for block, some in zip(blocks, columns, strict=True)
        for row in block.tolist()
    )
    return tuple(tuple(row.get(i, 0) for i in range(min(used), max(used) + 1)) for row in rows)


def _toom_cook(outputs: int, taps: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`data`, `filters` and `result.T`, by evaluating polynomials at POINTS and at infinity."""
    if taps == 1:
        return np.eye(outputs), np.ones((outputs, 1)), np.eye(outputs)
    products = outputs + taps - 1

    def evaluation(terms: int) -> np.ndarray:
        finite = np.vander(POINTS[: products - 1], terms, increasing=True)
        return np.vstack([finite, np.eye(terms)[-1]])

    data = np.linalg.inv(evaluation(products)).T
    # Moving the fractions to the filters leaves small integers for the far more numerous data.
    leading = np.array([[row[abs(row) > 1e-9][-1]] for row in data])
    return np.rint(data / leading), evaluation(taps) * leading, evaluation(outputs)
