"""The matrices of Winograd's convolutions (Lavin and Gray, arXiv:1509.09308).

Along one axis, a tile of outputs is `result @ ((filters @ taps) * (data @ inputs))`. Four outputs
of three taps take 6 products instead of 12, so a 4 x 4 tile takes 36 instead of 144. A stride
splits the taps into phases, which are small convolutions of their own. They are evaluated at the
same points, so that their products share rows of the matrices.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

type Matrix = tuple[tuple[float, ...], ...]

POINTS = (
    (),
    (0,),
    (0.625, -0.625),
    (0, 1, -1),
    (0.375, -0.375, 1.25, -1.25),
    (0, 2 / 3, -2 / 3, 1.5, -1.5),
    (0.25, -0.25, 0.75, -0.75, 1.75, -1.75),
    (0, 0.5, -0.5, 1, -1, 2, -2),
    (0.25, -0.25, 2 / 3, -2 / 3, 1.25, -1.25, 2, -2),
    (0, 0.375, -0.375, 0.75, -0.75, 1.25, -1.25, 2.5, -2.5),
)
"""By their number: symmetric points that come close to the least `Algorithm.growth`."""


class Algorithm(NamedTuple):
    """Its tiles read inputs from `-padding` on, and lie `step` inputs apart."""

    data: Matrix
    filters: Matrix
    result: Matrix
    """Transposed, so that all three have a row for each plane of a transformed tile."""
    products: tuple[tuple[int, ...], ...]
    """Each takes a row of `data` times a row of `filters`, and adds to a row of `result`."""
    step: int
    padding: int
    growth: float
    """How much it magnifies the operands' rounding errors, if those are independent."""

    def matrix(self, part: int) -> Matrix:
        return (self.data, self.filters, self.result)[part]

    @property
    def outputs(self) -> int:
        return len(self.result[0])


class Phase(NamedTuple):
    """outputs[i] += the sum over j of taps[j] * inputs[i + j], each given by its indices."""

    inputs: Sequence[int]
    taps: Sequence[int]
    outputs: Sequence[int]


@cache
def forward(tile: int, kernel: int, stride: int, padding: int) -> Algorithm:
    """For `tile` outputs at a time."""
    phases = []
    for first in range(stride):
        taps = range(first, kernel, stride)
        inputs = [first - padding + stride * i for i in range(tile + len(taps) - 1)]
        phases.append(Phase(inputs, taps, range(tile)))
    return _combine(phases, tile * stride)


@cache
def backward(tile: int, kernel: int, stride: int, padding: int) -> Algorithm:
    """For the gradient of `tile * stride` inputs at a time, from that of the outputs."""
    phases = []
    for first in range(stride):
        taps = range((first + padding) % stride, kernel, stride)[::-1]
        start = (first + padding - taps[0]) // stride
        inputs = range(start, start + tile + len(taps) - 1)
        phases.append(Phase(inputs, taps, range(first, tile * stride, stride)))
    return _combine(phases, tile)


def transpose(matrix: Matrix) -> Matrix:
    return tuple(zip(*matrix, strict=True))


def _combine(phases: list[Phase], step: int) -> Algorithm:
    """One algorithm that takes the products of all the phases, with each distinct row once."""
    points = POINTS[max(len(it.inputs) for it in phases) - 1]
    blocks = [_toom_cook(len(it.outputs), len(it.taps), points) for it in phases]
    for phase, (inputs, taps, outputs) in zip(phases, blocks, strict=True):
        if len(phase.taps) == 1:  # Its rows differ only in scale. The unshared side takes that.
            (inputs if phases[0].outputs == phases[-1].outputs else outputs)[...] *= taps
            taps[...] = 1
    stacks = list(map(_stack, zip(*blocks, strict=True), zip(*phases, strict=True)))
    data, filters, result = distinct = [tuple(dict.fromkeys(it)) for it in stacks]
    indices = (map(rows.index, stack) for rows, stack in zip(distinct, stacks, strict=True))
    padding = -min(it.inputs[0] for it in phases)
    variance = np.prod([np.square(it).sum(1) for it in stacks], 0).sum()
    growth = float(variance / sum(len(it.outputs) * len(it.taps) for it in phases)) ** 0.5
    products = tuple(zip(*indices, strict=True))
    return Algorithm(data, filters, result, products, step, padding, growth)


def _stack(blocks: Sequence[np.ndarray], columns: Sequence[Sequence[int]]) -> Matrix:
    """The blocks one below the other, each spread over its own columns."""
    used = [column for some in columns for column in some]
    rows = (
        dict(zip(some, row, strict=True))
        for block, some in zip(blocks, columns, strict=True)
        for row in block.round(10).tolist()
    )
    return tuple(tuple(row.get(i, 0) for i in range(min(used), max(used) + 1)) for row in rows)


def _toom_cook(outputs: int, taps: int, points: Sequence[float]) -> list[np.ndarray]:
    """`data`, `filters` and `result`, by evaluating at `points` and, for one more, at infinity."""
    products = outputs + taps - 1

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])[:products]

    data = np.linalg.inv(evaluation(products)).T
    # Moving each row's scale to the filters saves a product on the far more numerous data.
    leading = np.array([[row[abs(row) > 1e-9][-1]] for row in data])
    return [data / leading, evaluation(taps) * leading, evaluation(outputs)]
