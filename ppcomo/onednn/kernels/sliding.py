"""Depthwise convolution and pooling, which slide a window over each channel alone.

A stage fills a ring of padded lines, the kernel makes a line of its result from them, and another
stage takes that. A gradient slides over dy likewise, making `stride` lines of dx at a time.
"""

import math
from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

from ppcomo.onednn.kernels import stages
from ppcomo.onednn.kernels.jit import Program, kernel
from ppcomo.onednn.kernels.stages import Rows, Stage
from ppcomo.onednn.kernels.values import LANES, LINE, Array, Lanes, Value

STRIP = 7
"""Pixels that a convolution makes at a time, in registers. It divides the usual widths."""


class Axis(NamedTuple):
    kernel: int
    stride: int
    padding: int

    @property
    def transposed(self) -> "Axis":
        """The window over dy that serves `stride` pixels of dx."""
        before = (self.kernel - 1 - self.padding) // self.stride
        return Axis(before + (self.stride - 1 + self.padding) // self.stride + 1, 1, before)

    def taps_at(self, phase: int) -> list[tuple[int, int]]:
        """For the `phase`-th of those pixels: each tap that met it, and where in that window."""
        reaches = ((tap, phase + self.padding - tap) for tap in range(self.kernel))
        before = self.transposed.padding
        return [(tap, it // self.stride + before) for tap, it in reaches if it % self.stride == 0]

    def covered(self, window: Value, size: Value, counts_padding: bool) -> Value:
        start, margin = window * self.stride - self.padding, self.padding * counts_padding
        return ((start + self.kernel).at_most(size + margin) - start.at_least(-margin)).at_least(1)


class Windows(NamedTuple):
    down: Axis
    across: Axis
    channels: int

    @property
    def pitch(self) -> int:
        """An odd number of cache lines, so that a column of the ring spreads over the cache."""
        return LINE * (math.ceil(self.channels / LINE) | 1)

    def line_size(self, width: Any) -> Any:
        """Room for the padding, and for a last strip that overhangs."""
        return (width + STRIP * self.across.stride + 2 * self.across.kernel) * self.pitch

    def scratch_size(self, width: Any) -> Any:
        """A ring, and two blocks of `stride` lines."""
        return (self.down.kernel + 1 + 2 * self.down.stride) * self.line_size(width)


class Sizes(NamedTuple):
    """The height and width of x, and of y."""

    height: Any
    width: Any
    rows: Any
    columns: Any


class Line(NamedTuple):
    image: Value
    row: Value
    ring: list[Array]
    """The lines that its windows cover, from the first padded pixel."""
    result: Array
    spare: Array
    upcoming: list[Rows]


def _slide(
    k: Program,
    source: Stage,
    after: Stage | None,
    scratch: Array,
    sizes: Sizes,
    w: Windows,
    backward: bool = False,
    fill: float = 0,
) -> Iterator[Line]:
    """Yields this thread's lines. The caller fills in each one's `result`."""
    height, width, rows, columns = sizes
    size, (down, across, _), step = w.line_size(width), w, 1
    ring = k.own(scratch, w.scratch_size(width), fill)
    result = ring.after((down.kernel + 1) * size)
    spare = result.after(down.stride * size)
    if backward:
        height, width, rows, columns = rows, columns, height, width
        down, across, step = down.transposed, across.transposed, down.stride
    lines = (rows + step - 1) // step
    if after:
        stages.begin(k, after)
    for line in k.share(source.images * lines):
        image, row = line // lines, line % lines
        top = row * down.stride
        is_new = row.equals(0) | line.equals(k.share_start(source.images * lines))
        unread = top.where(is_new, top + max(down.kernel - down.stride, 0))
        for i in k.range(unread, top + down.kernel):
            slot, inside = ring.after(i % down.kernel * size), (i - down.padding).within(height)
            start = ((image * height + i - down.padding) * width).where(inside)
            slot = slot.after(k.integer(across.padding * w.pitch))
            stages.run(k, source, start, start + width.where(inside), slot, w.pitch)
            for at in k.range(0, k.integer(0).where(inside, width * w.pitch), LANES):
                slot[Lanes(at)] = k.constant(fill)
        covered = [ring.after((top + i) % down.kernel * size) for i in range(down.kernel)]
        first, last = (
            (image * rows + (it * step).at_most(rows)) * columns for it in (row, row + 1)
        )
        following = (image * height + top + down.kernel - down.padding) * width
        upcoming = [(source, following, width * down.stride), (after, first, last - first)]
        yield Line(image, row, covered, result, spare, upcoming)
        if after:
            stages.run(k, after, first, last, result, w.pitch)


def _at(pixel: Value | int, c: Lanes, w: Windows) -> Lanes:
    """A vector of a ring or a block, whose rows are padded and need no mask."""
    return Lanes(c.start + pixel * w.pitch)


def _strips(
    k: Program, line: Line, columns: Value, w: Windows, phase: int = 0, phases: int = 1
) -> Iterator[tuple[Lanes, Value]]:
    """Each vector of channels, and the first column of each strip."""
    strips, vectors = (columns + STRIP - 1) // STRIP, math.ceil(w.channels / LANES)
    prefetch = stages.prefetcher(k, line.upcoming, strips * (vectors * phases))
    for c in k.lanes(w.channels):
        for strip in k.range(0, strips):
            done = (c.start // LANES + phase * vectors) * strips + strip
            prefetch(done, done + 1)
            yield c, strip * STRIP


@kernel
def depthwise(
    k: Program, x: Stage, weights: Array, after: Stage, scratch: Array, sizes: Sizes, *, w: Windows
) -> None:
    """`weights` are [tap, channel]."""
    taps, stride = w.across.kernel, w.across.stride
    pixels = [Lanes(k.integer(it * w.pitch)) for it in range((STRIP - 1) * stride + taps)]
    for line in _slide(k, x, after, scratch, sizes, w):
        for c, column in _strips(k, line, sizes.columns, w):
            sums: dict[int, Value] = {}
            for i, data in enumerate(line.ring):
                row = [weights[c + (i * taps + j) * w.channels] for j in range(taps)]
                for pixel, at in enumerate(pixels):
                    value = data.after(column * stride * w.pitch + c.start)[at]
                    for out in range(STRIP):
                        if 0 <= pixel - out * stride < taps:
                            _add(sums, out, value * row[pixel - out * stride])
            for out, total in sums.items():
                line.result.after(column * w.pitch + c.start)[pixels[out]] = total


@kernel
def depthwise_gradients(
    k: Program,
    dy: Stage,
    x: Stage | None,
    gradients: Array | None,
    weights: Array,
    after: Stage | None,
    scratch: Array,
    sizes: Sizes,
    *,
    w: Windows,
) -> None:
    """Of x, for `after`, and of the weights, in a copy for each thread: [tap, `pitch`]."""
    (down, across, channels), (height, width, _, _) = w, sizes
    gradients = gradients and k.own(gradients, down.kernel * across.kernel * w.pitch)
    size, reach = w.line_size(width), STRIP + across.transposed.kernel - 1
    pixels = [Lanes(k.integer(it * w.pitch)) for it in range(reach * across.stride)]

    def strip(line: Line, c: Lanes, column: Value, i_phase: int, j_phase: int) -> None:
        first = (column * across.stride + j_phase) * w.pitch + c.start
        places, dx = pixels[:: across.stride][:STRIP], dict[int, Value]()
        inputs, results = line.spare.after(i_phase * size + first), line.result.after(first)
        xs = [inputs[at] for at in places]
        for i, i_at in down.taps_at(i_phase):
            data = line.ring[i_at].after(column * w.pitch + c.start)
            dys = [data[at] for at in pixels[:reach]]
            for j, j_at in across.taps_at(j_phase):
                tap = i * across.kernel + j
                weight = weights[c + tap * channels]
                for out in range(STRIP):
                    _add(dx, out, dys[out + j_at] * weight)
                if gradients:
                    terms = (a * b for a, b in zip(dys[j_at:], xs, strict=False))
                    gradients[_at(tap, c, w)] = sum(terms, gradients[_at(tap, c, w)])
        results = results.after(i_phase * width * w.pitch)
        for out, at in enumerate(places):
            results[at] = dx.get(out, k.constant(0))

    for line in _slide(k, dy, after, scratch, sizes, w, backward=True):
        top, columns = line.row * down.stride, (width + across.stride - 1) // across.stride
        if x:
            start = (line.image * height + top) * width
            for row in k.range(0, (height - top).at_most(down.stride)):
                rows = start + row * width, start + (row + 1) * width
                stages.run(k, x, *rows, line.spare.after(row * size), w.pitch)
            line.upcoming.append((x, start + down.stride * width, down.stride * width))
        # A strip that overhangs its line spills into the next, which is written after it.
        for i in range(down.stride):
            for _ in k.range(top + i, (top + i + 1).at_most(height)):
                for c, column in _strips(k, line, columns, w, i, down.stride):
                    for j in range(across.stride):
                        strip(line, c, column, i, j)


def _add(sums: dict[int, Value], index: int, term: Value) -> None:
    sums[index] = sums[index] + term if index in sums else term


@kernel
def pool(
    k: Program,
    x: Stage,
    winners: Array | None,
    after: Stage,
    scratch: Array,
    sizes: Sizes,
    *,
    w: Windows,
    average: bool,
    counts_padding: bool,
) -> None:
    """`winners` notes where in its window each maximum lay: the first, if there are several."""
    _, across, channels = w
    for line in _slide(k, x, after, scratch, sizes, w, fill=0 if average else -math.inf):
        prefetch = stages.prefetcher(k, line.upcoming, sizes.columns)
        for column in k.range(0, sizes.columns):
            prefetch(column, column + 1)
            share = _share(k, line.row, column, sizes, w, counts_padding)
            for c in k.lanes(channels):
                taps = product(line.ring, range(across.kernel))
                result, *others = (it[_at(column * across.stride + j, c, w)] for it, j in taps)
                winner = k.constant(0)
                for tap, value in enumerate(others, 1):
                    wins = value.beats(result)
                    result = result + value if average else value.where(wins, result)
                    winner = k.constant(tap).where(wins, winner)
                line.result[_at(column, c, w)] = result * share if average else result
                if winners:
                    pixel = (line.image * sizes.rows + line.row) * sizes.columns + column
                    winners[pixel * channels + c] = winner


@kernel
def pool_gradient(
    k: Program,
    dy: Stage,
    winners: Array | None,
    after: Stage,
    scratch: Array,
    sizes: Sizes,
    *,
    w: Windows,
    counts_padding: bool,
) -> None:
    """Of max pooling, or of average pooling if there are no `winners`."""
    down, across, channels = w
    window = list(product(range(down.transposed.kernel), range(across.transposed.kernel)))
    for line in _slide(k, dy, after, scratch, sizes, w, backward=True):
        columns = (sizes.width + across.stride - 1) // across.stride
        prefetch = stages.prefetcher(k, line.upcoming, columns)
        for column in k.range(0, columns):
            prefetch(column, column + 1)
            top, left = line.row - down.transposed.padding, column - across.transposed.padding
            shares = {
                (i, j): _share(k, top + i, left + j, sizes, w, counts_padding) for i, j in window
            }
            for c in k.lanes(channels):
                values = {(i, j): line.ring[i][_at(column + j, c, w)] for i, j in window}
                won = {}
                for i, j in window:
                    inside = (top + i).within(sizes.rows) & (left + j).within(sizes.columns)
                    pixel = (line.image * sizes.rows + top + i) * sizes.columns + left + j
                    if winners:  # Outside the map dy is zero, so any winner will do.
                        won[i, j] = winners[pixel.where(inside) * channels + c]
                for i_phase, j_phase in product(range(down.stride), range(across.stride)):
                    total = k.constant(0)
                    for (a, i), (b, j) in product(down.taps_at(i_phase), across.taps_at(j_phase)):
                        value, tap = values[i, j], a * across.kernel + b
                        total += value.where(won[i, j].equals(tap)) if won else value * shares[i, j]
                    pixel = column * across.stride + j_phase
                    at = _at(i_phase * sizes.width + pixel, c, w)
                    line.result[at.only_if(pixel < sizes.width)] = total


def _share(
    k: Program, row: Value, column: Value, sizes: Sizes, w: Windows, counts_padding: bool
) -> Value:
    """One over the number of pixels that an average takes."""
    down = w.down.covered(row, sizes.height, counts_padding)
    return k.constant(1) / (down * w.across.covered(column, sizes.width, counts_padding))
