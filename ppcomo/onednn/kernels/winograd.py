"""Winograd convolution. A thread takes a block of tiles from the map to the map, in its cache.

A transformed block has a matrix of tiles by channels for each plane. Target channels are worked
through a panel at a time, and source channels a chunk at a time. The size of the maps is known only
at run time, so a new size needs no new code.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from math import ceil
from typing import NamedTuple

from ppcomo.onednn.kernels import gemm
from ppcomo.onednn.kernels.gemm import Operand, per_word, strip_height
from ppcomo.onednn.kernels.jit import Program, kernel
from ppcomo.onednn.kernels.tiling import (
    DATA,
    FILTERS,
    PARTS,
    RESULT,
    Grid,
    Planes,
    Stack,
    Tiling,
    transform,
)
from ppcomo.onednn.kernels.toom_cook import Algorithm, transpose
from ppcomo.onednn.kernels.values import LANES, LINE, Array, Lanes, Value


@kernel
def convolve(
    k: Program,
    x: Array,
    filters: Array,
    y: Array,
    bias: Array | None,
    residual: Array | None,
    scratch: Array,
    *sizes: Value,
    t: Tiling,
    raw: bool,
    backward: bool,
    relu: bool,
) -> None:
    """`raw` filters are OIHW weights. Each block transforms each part just before its use."""
    for block in _blocks(k, t, RESULT, [x, y], scratch, sizes):
        target = block.grids[1]
        block.load(DATA, 0, t.chunks)
        for panel in block.each_panel():
            for chunk in k.range(0, t.chunks):
                if raw:
                    own = filters.after(block.group * t.sources * t.targets * t.taps)
                    ready = block.arrays[FILTERS]
                    _transform_filters(k, t, own, ready, panel, chunk, backward)
                    coming = _part(t, own, panel * t.chunks + chunk + 1, backward)
                else:
                    job = block.group * t.panels + panel
                    ready, coming = filters.after(job * block.stacks[FILTERS].size), None
                block.multiply(panel, chunk, ready, chunk > 0 if t.chunks > 1 else None, coming)
            for row in k.range(0, block.tiles):
                place = target.locate(block.first + row, target.steps)
                for column, c in _span(k, panel, t.panel, t.targets):
                    c += block.group * t.targets
                    for pixel, value in block.restore(block.arrays[RESULT], row, column):
                        at = place(*divmod(pixel, target.steps[1]), c)
                        value = value + bias[c] if bias else value
                        value = value + residual[at] if residual else value
                        y[at] = value.at_least(0) if relu else value


@kernel
def weight_gradient(
    k: Program, x: Array, dy: Array, weights: Array, scratch: Array, *sizes: Value, t: Tiling
) -> None:
    """Each team leaves its own OIHW sum in `weights`."""
    for block in _blocks(k, t, FILTERS, [x, dy], scratch, sizes):
        own = weights.after((block.team * t.groups + block.group) * t.targets * t.sources * t.taps)
        block.load(DATA, 0, t.chunks)
        for panel in block.each_panel():
            block.load(RESULT, panel, 1)
            for chunk in k.range(0, t.chunks):
                sums = block.sums(panel, chunk)
                part = _part(t, own, panel * t.chunks + chunk, backward=False)
                part = part._replace(size=k.integer(0).where(block.has_next, part.size))
                block.multiply(panel, chunk, sums, block.is_later, part)
                rows = (t.targets - panel * t.panel).at_most(t.panel)
                for row in k.range(0, k.integer(0).where(block.has_next, rows)):
                    for column, c in _span(k, chunk, t.chunk, t.sources):
                        taps = dict(block.restore(sums, row, column))
                        at = (panel * t.panel + row) * t.sources + c
                        own.set_records(at, [taps[it] for it in range(t.taps)])


@kernel
def add_up(k: Program, terms: Array, total: Array, count: Value, size: Value) -> None:
    for i in k.share_lanes(size):
        sums = k.variable()
        for term in k.range(0, count):
            sums.value += terms[i + term * size]
        total[i] = sums.value


@kernel
def transform_filters(
    k: Program, weights: Array, filters: Array, *, t: Tiling, backward: bool
) -> None:
    """OIHW -> a stack for each group and panel; `backward` has O as the source."""
    for job in k.share(t.groups * t.panels):
        own = weights.after(job // t.panels * t.sources * t.targets * t.taps)
        to = filters.after(job * t.stacks(RESULT)[FILTERS].size)
        _transform_filters(k, t, own, to, job % t.panels, k.integer(0), backward)


class _Runs(NamedTuple):
    """`size` numbers, in runs that start `pitch` apart."""

    array: Array
    size: Value
    run: int = 1
    pitch: int = 1


@dataclass
class _Block:
    """A thread's work on one group's channels of some tiles."""

    k: Program
    t: Tiling
    into: int
    maps: list[Array]
    grids: list[Grid]
    stacks: list[Stack]
    arrays: list[Array]
    team: Value
    first: Value
    tiles: Value
    group: Value
    panels: list[Value]
    is_later: Value
    has_next: Value

    def each_panel(self) -> Iterator[Value]:
        return self.k.range(self.panels[0], self.panels[1])

    def job(self, panel: Value, chunk: Value) -> Value:
        """How many pairs of a panel and a chunk come before this one."""
        start, stop = self.panels
        return (self.group * (stop - start) + panel - start) * self.t.chunks + chunk

    def sums(self, panel: Value, chunk: Value) -> Array:
        """Room for the transformed gradient. If no other block adds to it, all take the same."""
        job = self.job(panel, chunk).where(self.is_later | self.has_next)
        return self.arrays[FILTERS].after(job * self.stacks[FILTERS].size)

    def load(self, part: int, start: Value | int, count: int) -> None:
        """Transforms some chunks of the source, or panels of the target."""
        k, t, stack, matrices = self.k, self.t, self.stacks[part], self.t.matrices(part)
        array, grid = self.maps[part == RESULT], self.grids[part == RESULT]
        width, channels = (t.chunk, t.sources) if part == DATA else (t.panel, t.targets)
        shape = [len(it[0]) for it in matrices]
        # A word of bfloat16 holds two steps of the summed axis: two tiles, or two channels.
        together = per_word(t.dtype) if self.into == FILTERS else 1

        def read(place: Callable[..., Lanes], c: Lanes, i: int, j: int) -> Value:
            at = place(i, j, c + self.group * channels)
            if j >= shape[1] - grid.steps[1]:  # The processor doesn't see the next tile coming.
                array.prefetch(at.start + together * grid.steps[1] * grid.channels)
            return array[at]

        for row in k.range(0, (self.tiles + together - 1) // together):
            places = [grid.locate(self.first + row * together + i, shape) for i in range(together)]
            for piece in k.range(0, count):
                to = self.arrays[part].after(piece * stack.size + row * stack.columns)
                to = to.of(t.dtype) if together == 1 else to
                for column, c in _span(k, piece + start, width, channels):
                    rows = [transform(matrices, partial(read, it, c)) for it in places]
                    _store(to, column, stack.pitch * per_word(to.dtype), rows)

    def restore(self, sums: Array, row: Value, column: Lanes) -> Planes:
        """Transforms back what `multiply` has summed."""
        stack, (down, across) = self.stacks[self.into], self.t.matrices(self.into)
        at, matrices = column + row * stack.columns, (transpose(down), transpose(across))
        return transform(matrices, lambda i, j: sums[at + (i * len(across) + j) * stack.pitch])

    def multiply(
        self, panel: Value, chunk: Value, filters: Array, add: Value | None, coming: _Runs | None
    ) -> None:
        """All products between a chunk and a panel.

        Transforms would wait for memory and products don't need it. So each strip of a product
        fetches a little of the next block's maps, and of what else is `coming`.
        """
        k, t, into, stacks, packing = self.k, self.t, self.into, self.stacks, per_word(self.t.dtype)
        arrays = self.arrays[DATA].after(chunk * stacks[DATA].size), filters, self.arrays[RESULT]
        if into == RESULT:
            left, right, strides = DATA, FILTERS, (stacks[DATA].columns, 1)
            rows, depth = self.tiles, k.integer(ceil(min(t.sources, t.chunk) / packing))
        else:
            left, right, strides = RESULT, DATA, (1, t.panel)
            rows, depth = k.integer(t.panel), (self.tiles + packing - 1) // packing
        width = stacks[into].columns
        height = strip_height(width)
        strips, (start, stop) = (rows + height - 1) // height, self.panels
        share = ((width + strips - 1) // strips).at_most(LINE)
        turns, jobs = strips * t.products, t.groups * (stop - start) * t.chunks
        done = self.job(panel, chunk) * turns
        maps = zip(self.grids, self.maps, strict=True)
        ahead = (_Runs(*grid.ahead(it, self.first, self.tiles)) for grid, it in maps)
        fetches = [(_fetcher(k, jobs * turns, it), done) for it in ahead]
        fetches += [(_fetcher(k, turns, coming), k.integer(0))] if coming else []

        def matrices(number: Value) -> tuple[list[Array], Value]:
            planes, again = _product(t, into, number)
            return [arrays[it].after(planes[it] * stacks[it].pitch) for it in PARTS], again

        for number in k.range(0, t.products):
            at, again = matrices(number)
            after, _ = matrices(number + 1)
            a = Operand(at[left].of(t.dtype), *strides)
            b, out = Operand(at[right], width), Operand(at[into], width)
            adds = again | add if add else again if t.products > stacks[into].planes else None
            for row, size in _strips(k, rows, height):
                for fetch, before in fetches:
                    fetch(before + number * strips + row // height)
                # Distant operands are not in the cache: each strip fetches its part of the next.
                upcoming: list[tuple[Array, Value | int]] = [
                    (after[left].after(row * depth), size),
                    (after[right].after(row // height * share * depth), share),
                ]
                shape = size, width
                gemm.microkernel(k, a, b, out, row, shape, depth, adds, upcoming * t.distant)


def _blocks(
    k: Program, t: Tiling, into: int, maps: list[Array], scratch: Array, sizes: Sequence[Value]
) -> Iterator[_Block]:
    """Teams share out the blocks, and their members the panels. A thread may be several members."""
    room, size, teams, members, *geometry = sizes
    grids, stacks = t.grids(*geometry), t.stacks(into)
    tiles, data = grids[0].tiles, t.chunks * stacks[DATA].size
    starts = 0, data + stacks[RESULT].size, data
    for worker in k.share(teams * members):
        team, member = worker // members, worker % members
        arrays = [scratch.after(k.thread * room + it) for it in starts]
        start, stop = ((tiles + size - 1) // size * (team + i) // teams for i in (0, 1))
        panels = [t.panels * (member + i) // members for i in (0, 1)]
        for index in k.range(start, stop):
            for group in k.range(0, t.groups):
                work = team, index * size, size.at_most(tiles - index * size), group, panels
                order = index > start, index + 1 < stop
                yield _Block(k, t, into, maps, grids, stacks, arrays, *work, *order)


def _product(t: Tiling, into: int, number: Value) -> tuple[list[Value], Value]:
    """A product's three planes, and whether an earlier one had its plane `into`."""

    def look_up(index: Value, table: Sequence[int]) -> Value:
        def choose(other: Value, n: int) -> Value:
            return index.new(index.match(table[n])).where(index.equals(n), other)

        return reduce(choose, (n for n, it in enumerate(table) if it != n), index)

    def along(axis: Algorithm, index: Value) -> list[Value]:
        planes = list(zip(*sorted(axis.products, key=lambda it: it[into]), strict=True))
        repeats = [planes[into][:n].count(it) for n, it in enumerate(planes[into])]
        return [look_up(index, table) for table in (*planes, repeats)]

    count = len(t.across.products)
    down, across = along(t.down, number // count), along(t.across, number % count)
    planes = [down[it] * len(t.across.matrix(it)) + across[it] for it in PARTS]
    return planes, down[-1] + across[-1] > 0


def _strips(k: Program, rows: Value, height: int) -> Iterator[tuple[Value, int]]:
    """The start and the height of strips that cover `rows`, rounded up to an even number."""
    start = k.integer(0)
    for size in (height, 4, 2):
        stop = start + (rows + 1 - start) // size * size
        for row in k.range(start, stop, size):
            yield row, size
        start = stop


def _transform_filters(
    k: Program, t: Tiling, weights: Array, to: Array, panel: Value, chunk: Value, backward: bool
) -> None:
    """From a chunk to a panel. Channels beyond the last repeat it; no result depends on them."""
    stack, packing, width = t.stacks(RESULT)[FILTERS], per_word(t.dtype), len(t.across.filters[0])
    down, across = (t.targets, 1) if backward else (1, t.sources)

    def planes(source: Value, targets: list[Value]) -> Planes:
        source = source.at_most(t.sources - 1) if t.sources % t.chunk else source
        starts = [(source * down + target * across) * t.taps for target in targets]
        taps = gemm.columns(weights, starts, t.taps)
        return transform(t.matrices(FILTERS), lambda i, j: taps[i * width + j])

    for column in k.range(0, t.panel, LANES):
        targets = [panel * t.panel + column + lane for lane in range(LANES)]
        targets = [it.at_most(t.targets - 1) for it in targets] if t.targets % t.panel else targets
        for row in k.range(0, stack.rows):
            rows = [planes(chunk * t.chunk + row * packing + i, targets) for i in range(packing)]
            _store(to, Lanes(row * t.panel + column), stack.pitch, rows)


def _part(t: Tiling, weights: Array, number: Value, backward: bool) -> _Runs:
    """The OIHW weights between a panel and a chunk. Such pairs go by their `number`."""
    corner = number // t.chunks * t.panel, number % t.chunks * t.chunk
    run, pitch = (t.panel, t.targets) if backward else (t.chunk, t.sources)
    start = weights.after((corner[backward] * pitch + corner[not backward]) * t.taps)
    size = number.new(number.match(t.chunk * t.panel * t.taps))
    return _Runs(start, size, run * t.taps, pitch * t.taps)


def _fetcher(k: Program, turns: Value, runs: _Runs) -> Callable[[Value], None]:
    """Prefetches the `runs` over so many turns."""
    array, size, run, pitch = runs
    line = LINE * per_word(array.dtype)
    each = (size // (turns * line) + 1) * line

    def fetch(turn: Value) -> None:
        for i in k.range(turn * each, (turn + 1) * each, line):
            array.prefetch(i // run * pitch + i % run)

    return fetch


def _store(array: Array, at: Lanes, pitch: int, rows: list[Planes]) -> None:
    """One row in each plane, or two rows as interleaved bfloat16."""
    for (plane, value), *other in zip(*rows, strict=True):
        array[at + plane * pitch] = value.beside(other[0][1]) if other else value


def _span(k: Program, index: Value, width: int, channels: int) -> Iterator[tuple[Lanes, Lanes]]:
    """A panel's or a chunk's channels: their place in it, and in a map that may end early."""
    for start in k.range(0, width, LANES):
        c = Lanes(index * width + start)
        yield Lanes(start), c.below(channels) if channels % width else c
