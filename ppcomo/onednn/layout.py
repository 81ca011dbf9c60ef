"""Differentiable operations that only move numbers."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from math import ceil, prod

from ppcomo.onednn import formula
from ppcomo.onednn.buffer import ITEM_SIZES, Buffer
from ppcomo.onednn.formula import Formula, Shape, join, literal
from ppcomo.onednn.fusion import BLOCK_NUMBERS, dense, dtype_for, filling, produce
from ppcomo.onednn.kernels import stages
from ppcomo.onednn.kernels.values import LANES
from ppcomo.onednn.library import MemoryDesc, reorder, threads
from ppcomo.onednn.tape import Map, Tape


def flat(size: int) -> Shape:
    """How Paddle's tensors lie, whatever their own shapes."""
    return 1, 1, 1, size


def reshape(tape: Tape, x: Map, shape: Shape, dtype: str | None = None) -> Map:
    """The same numbers, in the order of NCHW, as a map of another `shape`."""
    if shape == x.data.shape:
        return x
    y = reshaped(x.data, shape, dtype)
    return tape.record(y, lambda dy: [reshaped(dy, x.data.shape, dtype)], x)


def reshaped(x: Formula, shape: Shape, dtype: str | None = None) -> Formula:
    def lies_flat(it: Shape) -> bool:
        return it[3] == 1 or it[1] * it[2] == 1

    def nchw(it: Shape) -> MemoryDesc:
        return MemoryDesc.dense((it[0], it[3], it[1], it[2]))

    buffer = dense(x, dtype)
    if (x.shape[0], x.width) != (shape[0], shape[3]):
        if not lies_flat(x.shape):
            source, buffer = buffer, Buffer.empty(flat(prod(shape)))
            reorder(MemoryDesc.nhwc(x.shape, source.dtype), nchw(x.shape))(source, buffer)
        if not lies_flat(shape):
            source, buffer = buffer, Buffer.empty(shape, dtype or dtype_for(shape))
            order = nchw(shape)._replace(dtype=source.dtype)
            reorder(order, MemoryDesc.nhwc(shape, buffer.dtype))(source, buffer)
    return formula.stored(replace(buffer, shape=shape))


def concatenate(tape: Tape, parts: Sequence[Map]) -> Map:
    """Along the channels."""
    cuts = list(pairwise(accumulate((it.data.width for it in parts), initial=0)))
    y = join([it.data for it in parts])
    return tape.record(y, lambda dy: [dy.columns(*cut) for cut in cuts], *parts)


def crop(tape: Tape, x: Map, shape: Shape, axis: int, start: int) -> Map:
    """Along the height or the width."""
    whole, dtype = x.data.shape, dtype_for(x.data.shape)
    apart = MemoryDesc.dense(shape, dtype)
    within = MemoryDesc.dense(whole, dtype)._replace(shape=shape)
    offset = start * prod(whole[axis + 1 :]) * ITEM_SIZES[dtype]

    def backward(dy: Formula) -> list[Formula]:
        dx = dense(literal(0, whole))
        reorder(apart, within)(dense(dy, dtype), replace(dx, address=dx.address + offset))
        return [formula.stored(dx)]

    source, y = dense(x.data), Buffer.empty(shape, dtype)
    reorder(within, apart)(replace(source, address=source.address + offset), y)
    return tape.record(formula.stored(y), backward, x)


def take(tape: Tape, x: Map, channels: Sequence[int]) -> Map:
    """Some of the channels, in any order, each at most once."""
    start, stop, width = channels[0], channels[0] + len(channels), x.data.width
    if list(channels) == list(range(start, stop)):

        def padded(dy: Formula) -> list[Formula]:
            before, after = (literal(0, (*dy.shape[:3], it)) for it in (start, width - stop))
            return [join([it for it in (before, dy, after) if it.width])]

        return tape.record(x.data.columns(start, stop), padded, x)
    places = {channel: place for place, channel in enumerate(channels)}
    inverse = [places.get(it, -1) for it in range(width)]
    return tape.record(_taken(x.data, channels), lambda dy: [_taken(dy, inverse)], x)


def _taken(x: Formula, channels: Sequence[int]) -> Formula:
    pitch = LANES * ceil(max(x.width, len(channels)) / LANES)
    block = ceil(BLOCK_NUMBERS / 4 / pitch)
    before, scratch = filling(x), Buffer.empty((threads(), 2, block, pitch))
    constants = {"columns": tuple(channels), "pitch": pitch}
    shape = *x.shape[:3], len(channels)
    return produce(shape, lambda after: stages.take(before, after, scratch, block, **constants))
