"""GEMM: products of small matrices that lie in one thread's cache.

bfloat16 matrices hold two steps of the summed axis side by side in each 32-bit word, which is how
the processor multiplies them. Strides count words.
"""

from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

from ppcomo.onednn.kernels.jit import Program
from ppcomo.onednn.kernels.values import LANES, MASK, REGISTERS, WORDS, Array, Lanes, Value

SUMS = REGISTERS * 3 // 4
"""Vectors of a product that stay in registers."""
PANEL = SUMS // 6 * LANES


class Operand(NamedTuple):
    array: Array
    row_stride: int
    column_stride: int = 1


def per_word(dtype: str) -> int:
    return 2 if dtype == "bfloat16" else 1


def panel_width(channels: int) -> int:
    """How many columns to multiply at a time: as many as the registers hold, in equal panels."""
    vectors, most = ceil(channels / LANES), PANEL // LANES
    return LANES * ceil(vectors / ceil(vectors / most))


def strip_height(columns: int) -> int:
    """How many rows to multiply at a time."""
    return 8 if columns < PANEL else 6


def columns(array: Array, starts: list[Value], count: int) -> list[Value]:
    """The transpose of rows of `count` numbers, one row for each lane. Gathers are far slower."""
    builder, found = array.builder, []
    for left in range(0, count, LANES):
        mask = MASK([int(left + lane < count) for lane in range(LANES)])
        rows = [array[Lanes(start + left, mask=mask)].ir for start in starts]
        for bit in (
            it for it in (8, 4, 2, 1) if it < LANES
        ):  # Swaps this bit of the row's number and of the lane's.
            order = [(lane & ~bit) + LANES * bool(lane & bit) for lane in range(LANES)]
            rows = [
                builder.shuffle_vector(
                    rows[i & ~bit], rows[i | bit], WORDS([it | i & bit for it in order])
                )
                for i in range(LANES)
            ]
        found += rows
    return [Value(builder, it) for it in found[:count]]


def microkernel(
    k: Program,
    a: Operand,
    b: Operand,
    out: Operand,
    row: Value,
    shape: tuple[int, int],
    depth: Value | int,
    add: Value | None = None,
    upcoming: Sequence[tuple[Array, Value | int]] = (),
) -> None:
    """A strip of `a @ b` from `row` down, summed in registers; added to `out` if `add` is true.

    Meanwhile it prefetches each `upcoming` array, by so many numbers at each step.
    """
    rows, starts = range(shape[0]), range(0, shape[1], LANES)
    left, right = (it.array.of("float32") for it in (a, b))
    left = left.after(row * a.row_stride)
    sums = {(i, j): k.variable() for i in rows for j in starts}
    strip = out.array.after(row * out.row_stride)
    for step in k.range(0, depth):
        for array, stride in upcoming:
            array.prefetch(step * stride)
        if add:  # A line at a time: asking for a whole strip at once stalls the products.
            down, across = step // len(starts) + 2 * len(rows), step % len(starts) * LANES
            strip.prefetch(down * out.row_stride + across)
        vectors = {j: right[Lanes(step * b.row_stride + j)] for j in starts}
        for i in rows:
            factor = left.after(step * a.column_stride).broadcast(k.integer(i * a.row_stride))
            for j, vector in vectors.items():
                if a.array.dtype == "bfloat16":
                    sums[i, j].value = sums[i, j].value.plus_pair_products(vector, factor)
                else:
                    sums[i, j].value += vector * factor
    for (i, j), total in sums.items():
        at = Lanes(k.integer(i * out.row_stride + j))
        strip[at] = total.value + strip[at.only_if(add)] if add else total.value
