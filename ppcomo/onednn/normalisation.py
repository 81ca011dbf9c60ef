"""All that follows a convolution, as one differentiable operation and one pass over memory:

    y = relu(max over splits of (z * scale + shift) + residual)

Batch norm's statistics take one pass more, and the gradient of the whole takes two.
The kernels see maps as rows of channels, one row a pixel.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from paddle import Tensor, nn

from ppcomo.onednn.buffer import Buffer, view
from ppcomo.onednn.kernels.jit import Program, kernel
from ppcomo.onednn.kernels.values import Array, Lanes, Value
from ppcomo.onednn.library import threads
from ppcomo.onednn.tape import Map, Tape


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


@dataclass(frozen=True)
class Affine:
    """(z - mean) * precision * weight + bias for each channel: a batch norm, a bias, or nothing."""

    mean: np.ndarray
    precision: np.ndarray
    weight: Tensor | None = None
    bias: Tensor | None = None
    from_batch: bool = False
    bypassed: bool = False

    def factors(self) -> tuple[np.ndarray, np.ndarray]:
        """The same as z * scale + shift."""
        scale, shift = self.precision, np.zeros_like(self.mean)
        if self.weight is not None and not self.bypassed:
            scale = scale * view(self.weight)
        if self.bias is not None and not self.bypassed:
            shift = view(self.bias)
        return scale, shift - self.mean * scale


def bias_only(channels: int, bias: Tensor | None = None) -> Affine:
    return Affine(np.zeros(channels), np.ones(channels), bias=bias)


def uses_batch(norm: nn.BatchNorm2D) -> bool:
    return norm.training if norm._use_global_stats is None else not norm._use_global_stats


def running_norm(norm: nn.BatchNorm2D) -> Affine:
    precision = (view(norm._variance) + norm._epsilon) ** -0.5
    return Affine(view(norm._mean).copy(), precision, norm.weight, norm.bias)


def batch_norm(norm: nn.BatchNorm2D, z: Buffer) -> Affine:
    """What `norm` does to `z`. In training this moves its running statistics."""
    width = z.shape[-1]
    if norm._mean.shape != [width]:
        raise ValueError(f"a batch norm of {norm._mean.shape[0]} channels was given {width}")
    if not uses_batch(norm):
        return running_norm(norm)
    rows = z.size // width
    if rows == 1:  # A single value has no variance, and Paddle passes it through.
        return Affine(np.zeros(width), np.ones(width), norm.weight, norm.bias, bypassed=True)
    pivot, sums = Buffer.empty((width,)), _zero_sums(width)
    _moments(z, pivot, sums, rows, width=width)
    deviation, square = np.asarray(sums).sum(axis=0) / rows
    mean, variance = np.asarray(pivot) + deviation, np.maximum(square - deviation**2, 0)
    for running, latest in ((view(norm._mean), mean), (view(norm._variance), variance)):
        running += (1 - norm._momentum) * (latest - running)
    precision = (variance + norm._epsilon) ** -0.5
    return Affine(mean, precision, norm.weight, norm.bias, from_batch=True)


def activate(
    tape: Tape,
    source: Map,
    affine: Affine | None = None,
    channels: Channels | None = None,
    residual: Map | None = None,
    *,
    relu: bool,
    consume: bool = False,
) -> Map:
    """relu(max over splits of affine(source) + residual). `consume` lets it overwrite `source`."""
    z = source.data
    affine = affine or bias_only(z.shape[-1])
    channels = channels or Channels(z.shape[-1])
    rows = z.size // channels.wide
    scale, shift = affine.factors()
    factors = Buffer.of_array(scale), Buffer.of_array(shift)
    in_place = consume and channels.splits == 1 and not tape.recording
    y = z if in_place else Buffer.empty((*z.shape[:-1], channels.narrow), z.dtype)
    check_residual(residual, y.shape)
    _forward(z, *factors, residual and residual.data, y, rows, channels=channels, relu=relu)

    # Name only what the backward step needs, so that the other maps are freed now.
    zeros_from = y if relu and residual else None
    to_source, to_residual = source.gradient, residual and residual.gradient
    constants = {"channels": channels, "relu": relu and not residual}

    def backward(dy: Buffer, more_dy: Buffer | None = None) -> None:
        sums, mean = _zero_sums(channels.wide), Buffer.of_array(affine.mean)
        _gradient_sums(z, *factors, mean, dy, more_dy, zeros_from, sums, rows, **constants)
        total, weighted = np.asarray(sums).sum(axis=0) * (not affine.bypassed)
        tape.add_gradient(affine.bias, total)
        tape.add_gradient(affine.weight, weighted * affine.precision)
        if to_source:
            share = -scale / rows * affine.from_batch
            slope = share * weighted * affine.precision**2
            line = Buffer.of_array(slope), Buffer.of_array(share * total - slope * affine.mean)
            dz = z if consume else z.like()
            _backward(z, *factors, *line, dy, dz, rows, **constants)
            to_source.add(dz)
        if to_residual:
            to_residual.add(dy)

    return tape.record(y, backward, source, residual, affine.weight, affine.bias, terms=2)


def check_residual(residual: Map | None, shape: tuple[int, ...]) -> None:
    if residual and residual.data.shape != shape:
        raise ValueError(f"a block's body gives NHWC {shape}, its shortcut {residual.data.shape}")


def _zero_sums(channels: int) -> Buffer:
    """Two sums a channel for each thread."""
    sums = Buffer.empty((threads(), 2, channels), "float64")
    np.asarray(sums).fill(0)
    return sums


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
def _moments(k: Program, z: Array, pivot: Array, sums: Array, rows: Value, *, width: int) -> None:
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
def _forward(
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
def _gradient_sums(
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
def _backward(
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
