"""How Winograd's tiles cover a map, how they are transformed, and how they then lie in memory."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, reduce
from math import ceil, prod
from operator import add
from typing import NamedTuple

from ppcomo.onednn.kernels.gemm import per_word
from ppcomo.onednn.kernels.toom_cook import Algorithm, Matrix
from ppcomo.onednn.kernels.values import LINE, Array, Lanes, Value

type Planes = Iterator[tuple[int, Value]]
DATA, FILTERS, RESULT = PARTS = range(3)


class Stack(NamedTuple):
    """The layout of a matrix for each plane, in 32-bit words."""

    planes: int
    rows: int
    columns: int

    @property
    def pitch(self) -> int:
        """An odd number of cache lines, or all the planes would compete for one set of a cache."""
        return (ceil(self.rows * self.columns / LINE) | 1) * LINE

    @property
    def size(self) -> int:
        return self.planes * self.pitch


class Tiling(NamedTuple):
    """The constants of a kernel. Channels are counted within one of the `groups`."""

    down: Algorithm
    across: Algorithm
    dtype: str
    groups: int
    sources: int
    targets: int
    chunk: int
    panel: int
    capacity: int
    """The most tiles in a block."""
    distant: bool
    """Whether the transformed filters are far too many for a core's own cache."""

    @property
    def chunks(self) -> int:
        return ceil(self.sources / self.chunk)

    @property
    def panels(self) -> int:
        return ceil(self.targets / self.panel)

    @property
    def products(self) -> int:
        return len(self.down.products) * len(self.across.products)

    @property
    def taps(self) -> int:
        return prod(len(it[0]) for it in self.matrices(FILTERS))

    def matrices(self, part: int) -> list[Matrix]:
        return [self.down.matrix(part), self.across.matrix(part)]

    def stacks(self, into: int) -> list[Stack]:
        """For a chunk, its filters to a panel, and a panel. Two multiply `into` the third."""
        tiles, chunk, panel, packing = self.capacity, self.chunk, self.panel, per_word(self.dtype)
        if into == FILTERS:
            shapes = (tiles // packing, chunk), (panel, chunk), (tiles // packing, panel)
        else:
            shapes = (tiles, chunk // packing), (chunk // packing, panel), (tiles, panel)
        return [Stack(prod(map(len, self.matrices(part))), *shapes[part]) for part in PARTS]

    def grids(self, batch: Value, *sizes: Value) -> list["Grid"]:
        """Over the source and the target, whose heights and widths are the `sizes`."""
        axes, sides = (self.down, self.across), (self.down.outputs, self.across.outputs)
        down, across = ((sizes[2 + i] + side - 1) // side for i, side in enumerate(sides))
        tiles = down, across, batch * down * across
        steps, padding = [it.step for it in axes], [it.padding for it in axes]
        return [
            Grid(sizes[0], sizes[1], self.groups * self.sources, *tiles, steps, padding),
            Grid(sizes[2], sizes[3], self.groups * self.targets, *tiles, sides, (0, 0)),
        ]


class Grid(NamedTuple):
    """How so many `tiles` cover NHWC maps, `down` by `across` to an image."""

    height: Value
    width: Value
    channels: int
    down: Value
    across: Value
    tiles: Value
    steps: Sequence[int]
    padding: Sequence[int]

    def locate(self, tile: Value, shape: Sequence[int]) -> Callable[[int, int, Lanes], Lanes]:
        """Gives the place of some channels of the tile's pixel (i, j), masked outside the map."""
        line = tile // self.across
        top = line % self.down * self.steps[0] - self.padding[0]
        left = tile % self.across * self.steps[1] - self.padding[1]
        corner = (line // self.down * self.height + top) * self.width + left
        starts = [(corner + i * self.width) * self.channels for i in range(shape[0])]
        rows = [(top + i).within(self.height) & (tile < self.tiles) for i in range(shape[0])]
        columns = [(left + j).within(self.width) for j in range(shape[1])]
        inside = [[row & column for column in columns] for row in rows]
        return lambda i, j, c: (c + starts[i] + j * self.channels).only_if(inside[i][j])

    def ahead(self, array: Array, first: Value, count: Value) -> tuple[Array, Value]:
        """Roughly, the start and size of what the block after this one is the first to touch."""
        size, tiles = self.height * self.width * self.channels, self.down * self.across
        return array.after((first + count + self.across) * size // tiles), count * size // tiles


def transform(matrices: Sequence[Matrix], read: Callable[[int, int], Value]) -> Planes:
    """`down @ square @ across.T`, a column at a time, which keeps fewer values in registers."""
    down, across = matrices
    rows, columns = range(len(down[0])), range(len(across[0]))
    lines = [_times(across, [read(i, j) for j in columns]) for i in rows]
    for j, column in enumerate(zip(*lines, strict=True)):
        for i, value in enumerate(_times(down, column)):
            yield i * len(across) + j, value


def _times(matrix: Matrix, line: Sequence[Value]) -> list[Value]:
    """`matrix @ line`. Rows or columns for the points p and -p share their partial sums."""

    @cache
    def total(terms: tuple[tuple[int, float], ...]) -> Value:
        return reduce(add, (_scaled(line[i], weight) for i, weight in reversed(terms)))

    def parts(row: Sequence[float]) -> Iterator[Value]:
        twins = [it for it in matrix if it != row and list(map(abs, it)) == list(map(abs, row))]
        sums: dict[object, list[int]] = {}
        for i in filter(row.__getitem__, range(len(row))):
            key = twins[0][i] == row[i] if twins else tuple(abs(it[i]) for it in matrix)
            sums.setdefault(key, []).append(i)
        for some in sorted(sums.values(), key=lambda it: abs(row[it[-1]]) != 1):
            last = row[some[-1]]
            yield _scaled(total(tuple((i, row[i] / last) for i in some)), last)

    return [reduce(add, parts(row)) for row in matrix]


def _scaled(value: Value, weight: float) -> Value:
    return value if weight == 1 else value * weight
