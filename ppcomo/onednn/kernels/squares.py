"""Squares of pixels, a vector of channels each: where they lie in a map, and their transforms."""

from collections.abc import Iterator, Sequence
from functools import cache, reduce
from itertools import product
from operator import add
from typing import NamedTuple

from ppcomo.onednn.kernels.jit import Program
from ppcomo.onednn.kernels.products import padded
from ppcomo.onednn.kernels.values import LANES, Array, Lanes, Value
from ppcomo.onednn.winograd import Matrix


def transform(matrix: Matrix, square: list[Value]) -> list[Value]:
    """`matrix @ square @ matrix.T`, on squares that lie row after row."""

    size = len(matrix[0])
    rows = [_times(matrix, square[start : start + size]) for start in range(0, size * size, size)]
    columns = [_times(matrix, column) for column in zip(*rows, strict=True)]
    return [value for row in zip(*columns, strict=True) for value in row]


def _times(matrix: Matrix, line: Sequence[Value]) -> list[Value]:
    """`matrix @ line`. Rows for the points p and -p share their sums of even and of odd terms."""

    @cache
    def total(terms: tuple[tuple[int, float], ...]) -> Value:
        return reduce(add, (_scaled(line[i], weight) for i, weight in reversed(terms)))

    def halves(row: Sequence[float]) -> Iterator[Value]:
        for first in (0, 1):
            if terms := [(i, row[i]) for i in range(first, len(row), 2) if row[i]]:
                last = terms[-1][1]
                yield _scaled(total(tuple((i, weight / last) for i, weight in terms)), last)

    return [reduce(add, halves(row)) for row in matrix]


def _scaled(value: Value, weight: float) -> Value:
    return value if weight == 1 else value * weight


def span(k: Program, first: Value, count: int, channels: int) -> Iterator[tuple[Lanes, Lanes]]:
    """`count` channels from `first` on: their place in a panel, and in a map that may end early."""
    for start in k.range(0, count, LANES):
        c = Lanes(first + start)
        yield Lanes(start), c if padded(channels) == channels else c.below(channels)


class Grid(NamedTuple):
    """How tiles cover a map: `down` by `across` of them, `step` apart, from `-padding` on."""

    height: int
    width: int
    channels: int
    down: int
    across: int
    step: int
    padding: int = 0

    def square(self, x: Array, tile: Value, tiles: Value, size: int) -> "Square":
        """Of `size` pixels a side. A tile beyond the last of the `tiles` lies outside the map."""
        line = tile // self.across
        top = line % self.down * self.step - self.padding
        left = tile % self.across * self.step - self.padding
        corner = ((line // self.down * self.height + top) * self.width + left) * self.channels
        rows = [self._inside(top, i, self.down, self.height, tile < tiles) for i in range(size)]
        pixels = [
            (
                (i * self.width + j) * self.channels,
                self._inside(left, j, self.across, self.width, rows[i]),
            )
            for i, j in product(range(size), repeat=2)
        ]
        return Square(x.after(corner), pixels, self)

    def _inside(self, start: Value, offset: int, count: int, size: int, also: Value) -> Value:
        always = 0 <= offset - self.padding < size - (count - 1) * self.step
        return also if always else also & (start + offset).within(size)


class Square(NamedTuple):
    """Each pixel's offset from the `corner`, and whether it lies inside the map."""

    corner: Array
    pixels: list[tuple[int, Value]]
    grid: Grid

    def places(self, c: Lanes) -> list[Lanes]:
        return [(c + offset).only_if(inside) for offset, inside in self.pixels]

    def prefetch(self, c: Lanes) -> None:
        """Start to fetch the tile below; the processor doesn't see so many short runs coming."""
        _, width, channels, _, _, step, padding = self.grid
        for i, j in product(range(padding, padding + step), repeat=2):
            self.corner.prefetch(c.start + ((step + i) * width + j) * channels)

    def read(self, c: Lanes) -> list[Value]:
        self.prefetch(c)
        return [self.corner[at] for at in self.places(c)]
