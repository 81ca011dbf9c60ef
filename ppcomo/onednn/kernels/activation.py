"""All that follows a convolution, in one pass over memory:

    y = relu(max over splits of (z * scale + shift) + residual)

Batch norm's statistics take one pass more, and the gradient of the whole takes two.
Maps are rows of channels here, one row a pixel.
"""

from collections.abc import Iterator
from typing import NamedTuple

from ppcomo.onednn.kernels.jit import Program, kernel
from ppcomo.onednn.kernels.values import Array, Lanes, Value


class Channels(NamedTuple):
    """z has `groups * splits * width` channels, in that order, and y has `groups * width`."""

    width: int
    splits: int = 1
    groups: int = 1

    @property
    def narrow(self) -> int:
        return self.groups * self.width

    @property
    def wide(self) -> int:
        return self.splits * self.narrow


def _columns(
    k: Program, rows: Value, channels: Channels
) -> Iterator[tuple[Iterator[Value], Lanes, list[Lanes]]]:
    """Yields some rows, a vector of y's channels, and the channels of its splits in z.

    Going down a few rows at a time keeps each channel's factors and sums in registers.
    """
    width, splits, groups = channels
    height = max(4, 1024 // channels.wide)
    for block in k.share((rows + height - 1) // height):
        start, stop = block * height, (block + 1) * height
        for group in k.range(0, groups):
            for c in k.lanes(width):
                sources = [c + (group * splits + split) * width for split in range(splits)]
                yield k.range(start, stop.where(stop < rows, rows)), c + group * width, sources


def _running_maxima(responses: list[Value]) -> list[Value]:
    maxima = responses[:1]
    for response in responses[1:]:
        maxima.append(response.where(response.beats(maxima[-1]), maxima[-1]))
    return maxima


def _route(gradient: Value, inputs: list[Value], affine: list, relu: bool) -> list[Value]:
    """Each split's part of y's gradient. A tie halves it, as in a chain of `paddle.maximum`."""
    responses = [z * scale + shift for z, (scale, shift) in zip(inputs, affine, strict=True)]
    *rivals, best = _running_maxima(responses)
    if relu:
        gradient = gradient.where(best > 0)
    parts: list[Value] = []
    for response, rival in zip(responses[:0:-1], reversed(rivals), strict=True):
        parts.append(gradient.where(response > rival, (gradient * 0.5).where(response >= rival)))
        gradient -= parts[-1]
    return [gradient, *reversed(parts)]


@kernel
def moments(k: Program, z: Array, pivot: Array, sums: Array, rows: Value, *, width: int) -> None:
    """Adds z - pivot and its square to `sums[thread]`, and sets `pivot` to z's first row.

    Taken about a typical value, the variance doesn't cancel away under a large mean.
    """
    for c in k.share_lanes(width):
        pivot[c] = z[c]
    for some_rows, c, _ in _columns(k, rows, Channels(width)):
        origin, total, squares = z[c], k.variable(), k.variable()
        for row in some_rows:
            deviation = z[row * width + c] - origin
            total.value += deviation
            squares.value += deviation * deviation
        sums.accumulate(k.thread * 2 * width + c, total.value)
        sums.accumulate(k.thread * 2 * width + width + c, squares.value)


@kernel
def forward(
    k: Program,
    z: Array,
    scale: Array,
    shift: Array,
    residual: Array | None,
    y: Array,
    rows: Value,
    *,
    channels: Channels,
    relu: bool,
) -> None:
    for some_rows, c, sources in _columns(k, rows, channels):
        affine = [(s, scale[s], shift[s]) for s in sources]
        for row in some_rows:
            at = row * channels.narrow + c
            best = _running_maxima([z[row * channels.wide + s] * a + b for s, a, b in affine])[-1]
            if residual:
                best += residual[at]
            y[at] = best.relu() if relu else best


@kernel
def gradient_sums(
    k: Program,
    z: Array,
    scale: Array,
    shift: Array,
    mean: Array,
    dy: Array,
    more_dy: Array | None,
    y: Array | None,
    sums: Array,
    rows: Value,
    *,
    channels: Channels,
    relu: bool,
) -> None:
    """Adds each split's gradient g, and g * (z - mean), to `sums[thread]`.

    First `dy` takes in `more_dy` and is zeroed where `y` is zero, so that it is the residual's
    gradient. Without a residual, `relu` finds the same zeros from z and saves reading y.
    """
    wide = channels.wide
    for some_rows, c, sources in _columns(k, rows, channels):
        affine, means = [(scale[s], shift[s]) for s in sources], [mean[s] for s in sources]
        totals = [(k.variable(), k.variable()) for _ in sources]
        for row in some_rows:
            at = row * channels.narrow + c
            gradient = dy[at] + more_dy[at] if more_dy else dy[at]
            if y:
                gradient = gradient.where(y[at] > 0)
            if y or more_dy:
                dy[at] = gradient
            inputs = [z[row * wide + s] for s in sources]
            for split, part in enumerate(_route(gradient, inputs, affine, relu)):
                totals[split][0].value += part
                totals[split][1].value += part * (inputs[split] - means[split])
        for s, (total, weighted) in zip(sources, totals, strict=True):
            sums.accumulate(k.thread * 2 * wide + s, total.value)
            sums.accumulate(k.thread * 2 * wide + wide + s, weighted.value)


@kernel
def backward(
    k: Program,
    z: Array,
    scale: Array,
    shift: Array,
    slope: Array,
    offset: Array,
    dy: Array,
    dz: Array,
    rows: Value,
    *,
    channels: Channels,
    relu: bool,
) -> None:
    """dz = g * scale + z * slope + offset, where the last two come through the statistics."""
    for some_rows, c, sources in _columns(k, rows, channels):
        affine = [(scale[s], shift[s]) for s in sources]
        lines = [(slope[s], offset[s]) for s in sources]
        for row in some_rows:
            inputs = [z[row * channels.wide + s] for s in sources]
            parts = _route(dy[row * channels.narrow + c], inputs, affine, relu)
            for split, (a, b) in enumerate(lines):
                gradient = parts[split] * affine[split][0] + (inputs[split] * a + b)
                dz[row * channels.wide + sources[split]] = gradient
