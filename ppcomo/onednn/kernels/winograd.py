"""Winograd convolution. A thread takes a block of tiles from the map to the map, in its cache.

A transformed tile has a plane of channels for each product of the algorithm. Output channels are
worked through a panel at a time. Threads share out the blocks or, if those are few, the panels.
"""

from collections.abc import Iterator, Sequence
from functools import cache, reduce
from itertools import product
from math import ceil
from operator import add
from typing import NamedTuple

from ppcomo.onednn.kernels import gemm
from ppcomo.onednn.kernels.gemm import Operand, padded, panel_width, per_word, strip_height
from ppcomo.onednn.kernels.jit import Program, kernel
from ppcomo.onednn.kernels.toom_cook import Algorithm, Matrix, transpose
from ppcomo.onednn.kernels.values import LANES, Array, Lanes, Value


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
        pixels = []
        for i, j in product(range(size), repeat=2):
            inside = self._inside(left, j, self.across, self.width, rows[i])
            pixels.append(((i * self.width + j) * self.channels, inside))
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


class Tiling(NamedTuple):
    algorithm: Algorithm
    source: Grid
    target: Grid

    @property
    def depth(self) -> int:
        return padded(self.source.channels)

    @property
    def panel(self) -> int:
        return panel_width(self.target.channels)

    @property
    def panels(self) -> int:
        return ceil(self.target.channels / self.panel)

    @property
    def filters_are_distant(self) -> bool:
        """Whether the transformed filters are far too many for a core's own cache."""
        return self.algorithm.planes * self.panels * self.filter_pitch > 2**19

    # Each pitch has a spare cache line, or all its rows would compete for one set of the cache.
    @property
    def source_pitch(self) -> int:
        return self.algorithm.planes * self.depth + 2 * LANES

    @property
    def target_pitch(self) -> int:
        return self.algorithm.planes * self.panel + LANES

    @property
    def filter_pitch(self) -> int:
        return self.depth * self.panel + 2 * LANES

    @property
    def gradient_pitch(self) -> int:
        return self.panels * self.panel * self.depth + LANES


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


def _row(array: Array, row: Value, pitch: int) -> tuple[Array, int]:
    """Where a row of the summed axis starts, and its step: rows of bfloat16 are interleaved."""
    step = per_word(array.dtype)
    return array.after(row // step * step * pitch + row % step), step


@kernel
def transform_filters(
    k: Program, weights: Array, filters: Array, *, tiling: Tiling, backward: bool
) -> None:
    """OIHW -> [panel, plane, source channel, target channel]; `backward` has O as the source."""
    matrix = tiling.algorithm.filters
    sources, targets = tiling.source.channels, tiling.target.channels
    taps = len(matrix[0]) ** 2
    for job in k.share(tiling.panels * tiling.depth):
        panel, source = job // tiling.depth, job % tiling.depth
        planes = filters.after(panel * tiling.algorithm.planes * tiling.filter_pitch)
        row, step = _row(planes, source, tiling.panel)
        for column, c in span(k, panel * tiling.panel, tiling.panel, targets):
            c = c.only_if(source < sources) if sources < tiling.depth else c
            if backward:
                square = weights.records(source * targets + c, taps)
            else:
                square = [weights[(c * sources + source) * taps + tap] for tap in range(taps)]
            for plane, value in enumerate(transform(matrix, square)):
                row[column * step + plane * tiling.filter_pitch] = value


@kernel
def convolve(
    k: Program,
    x: Array,
    filters: Array,
    y: Array,
    bias: Array | None,
    residual: Array | None,
    inputs: Array,
    products: Array,
    tiles: Value,
    block: Value,
    *,
    tiling: Tiling,
    by_panels: bool,
    relu: bool,
) -> None:
    """`inputs` and `products` have room for a `block` of tiles for each thread."""
    algorithm, source, target = tiling
    inputs = inputs.after(k.thread * block * tiling.source_pitch)
    products = products.after(k.thread * block * tiling.target_pitch)

    def transform_input(tile: Value, planes: Array) -> None:
        square = source.square(x, tile, tiles, len(algorithm.data[0]))
        for column, c in span(k, k.integer(0), tiling.depth, source.channels):
            for plane, value in enumerate(transform(algorithm.data, square.read(c))):
                planes[column + plane * tiling.depth] = value

    def multiply(panel: Value, plane: Value) -> None:
        packing, height = per_word(x.dtype), strip_height(tiling.panel)
        weights = filters.after((panel * algorithm.planes + plane) * tiling.filter_pitch)
        a = Operand(inputs.after(plane * tiling.depth), tiling.source_pitch // packing)
        b = Operand(weights, tiling.panel)
        out = Operand(products.after(plane * tiling.panel), tiling.target_pitch)
        depth = ceil(source.channels / packing)
        for row in k.range(0, block, height):
            # Each strip fetches a part of the next plane's filters.
            part = weights.after(tiling.filter_pitch + row // height * (depth * packing * LANES))
            upcoming = part if tiling.filters_are_distant else None
            gemm.microkernel(k, a, b, out, row, (height, tiling.panel), depth, upcoming=upcoming)

    def store_output(tile: Value, planes: Array, panel: Value) -> None:
        square = target.square(y, tile, tiles, len(algorithm.result))
        addend = residual and target.square(residual, tile, tiles, 1).corner
        for column, c in span(k, panel * tiling.panel, tiling.panel, target.channels):
            square.prefetch(c)
            values = [planes[column + plane * tiling.panel] for plane in range(algorithm.planes)]
            values = transform(algorithm.result, values)
            for at, value in zip(square.places(c), values, strict=True):
                value = value + bias[c] if bias else value
                value = value + addend[at] if addend else value
                square.corner[at] = value.relu() if relu else value

    for index in k.share((tiles + block - 1) // block, split=not by_panels):
        for row in k.range(0, block):
            transform_input(index * block + row, inputs.after(row * tiling.source_pitch))
        for panel in k.share(tiling.panels, split=by_panels):
            for plane in k.range(0, algorithm.planes):
                multiply(panel, plane)
            for row in k.range(0, block):
                store_output(index * block + row, products.after(row * tiling.target_pitch), panel)


@kernel
def weight_gradient(
    k: Program,
    x: Array,
    dy: Array,
    gradients: Array,
    inputs: Array,
    deltas: Array,
    tiles: Value,
    block: Value,
    *,
    tiling: Tiling,
    by_panels: bool,
) -> None:
    """The transformed filters' gradient, as [plane, target channel, source channel].

    Threads that share out the blocks have a copy of it each, and each needs at least one block.
    """
    algorithm, source, target = tiling
    inputs = inputs.after(k.thread * block * tiling.source_pitch)
    deltas = deltas.after(k.thread * block * tiling.target_pitch)
    blocks = (tiles + block - 1) // block
    first_block = 0 if by_panels else k.share_start(blocks)
    if not by_panels:
        gradients = gradients.after(k.thread * algorithm.planes * tiling.gradient_pitch)

    def load(first_tile: Value, panel: Value | None = None) -> None:
        """Transforms a block of x or, given a panel, of dy."""
        if panel is None:
            data, grid, matrix, to = x, source, algorithm.data, inputs
            pitch, first, count = tiling.source_pitch, k.integer(0), tiling.depth
        else:
            data, grid, matrix, to = dy, target, transpose(algorithm.result), deltas
            pitch, first, count = tiling.target_pitch, panel * tiling.panel, tiling.panel
        for row in k.range(0, block):
            square = grid.square(data, first_tile + row, tiles, len(matrix[0]))
            planes, step = _row(to, row, pitch)
            for column, c in span(k, first, count, grid.channels):
                for plane, value in enumerate(transform(matrix, square.read(c))):
                    planes[(column + plane * count) * step] = value

    def multiply(panel: Value, plane: Value, add: Value) -> None:
        packing, width = per_word(x.dtype), panel_width(source.channels)
        a = Operand(deltas.after(plane * tiling.panel * packing), 1, tiling.target_pitch)
        corner = plane * tiling.gradient_pitch + panel * tiling.panel * tiling.depth
        for left in k.range(0, tiling.depth, width):
            b = Operand(inputs.after((plane * tiling.depth + left) * packing), tiling.source_pitch)
            out = Operand(gradients.after(corner + left), tiling.depth)
            for row, height in k.strips(tiling.panel, strip_height(width)):
                gemm.microkernel(k, a, b, out, row, (height, width), block // packing, add)

    for index in k.share(blocks, split=not by_panels):
        load(index * block)
        for panel in k.share(tiling.panels, split=by_panels):
            load(index * block, panel)
            for plane in k.range(0, algorithm.planes):
                multiply(panel, plane, add=index > first_block)


@kernel
def restore_filters(
    k: Program, gradients: Array, weights: Array, copies: Value, *, tiling: Tiling
) -> None:
    """The sum of what `weight_gradient` left -> OIHW."""
    planes, sources = tiling.algorithm.planes, tiling.source.channels
    matrix = transpose(tiling.algorithm.filters)
    for target in k.share(tiling.target.channels):
        for c in k.lanes(sources):
            sums = [k.variable() for _ in range(len(matrix) ** 2)]
            for copy in k.range(0, copies):
                row = gradients.after(copy * planes * tiling.gradient_pitch + target * tiling.depth)
                square = [row[c + plane * tiling.gradient_pitch] for plane in range(planes)]
                for total, value in zip(sums, transform(matrix, square), strict=True):
                    total.value += value
            weights.set_records(target * sources + c, [total.value for total in sums])
