"""Element-wise work on some rows of a map: on its own, or before or after another kernel's work.

A map is a matrix with a row for each pixel. A kernel that takes stages works on a block of rows in
its thread's cache: one stage fills the block, and another stores or sums what the kernel made.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import product
from typing import Any, NamedTuple

from ppcomo.onednn.buffer import CACHE_LINE, ITEM_SIZES
from ppcomo.onednn.kernels import functions
from ppcomo.onednn.kernels.jit import Program, kernel
from ppcomo.onednn.kernels.values import LANES, LINE, Array, Lanes, Value, pick

_FINE = 2**16
"""The unit of a fixed-point fraction."""

PRIMITIVES: dict[str, Callable[..., Value]] = {
    **{it: getattr(operator, it) for it in ("add", "sub", "mul", "truediv", "lt", "gt", "ge")},
    **{it: getattr(Value, it) for it in ("where", "at_least", "at_most", "beats", "widened")},
    **{it: operator.methodcaller("through", it) for it in ("sqrt", "fabs")},
    "and": operator.and_,
    "exp": functions.exp,
    "log": functions.log,
    "identity": lambda x: x,
}


class Reach(Enum):
    """What an operand or a sum has a row for."""

    ALL, IMAGE, PIXEL = range(3)


class Memory(Enum):
    BLOCK = "the kernel's own block"


class Place(NamedTuple):
    """Columns of a matrix, from `offset` on. Its rows are `pitch` numbers apart."""

    array: Any
    pitch: Any
    offset: Any = 0


@dataclass(frozen=True)
class Code:
    """Values and places go by their positions.

    A value is (primitive, *values), ("literal", number), ("count", place), or ("load" or "total",
    place, reach, whether one number serves all channels). A total adds up the threads' copies.
    """

    values: tuple[tuple, ...]
    stores: tuple[tuple[int, int], ...]
    sums: tuple[tuple[int, int, Reach], ...]
    whole_vectors: bool
    streams: bool
    """Whether float32 maps are stored past the caches."""


class Loop(NamedTuple):
    code: Code
    width: Any
    places: list[Place]


class Stage(NamedTuple):
    images: Any
    pixels: Any
    loops: list[Loop]


Rows = tuple[Stage | None, Value, Value]
"""A stage, the first of some rows, and their number."""


@kernel
def elementwise(k: Program, stage: Stage, block: Value) -> None:
    begin(k, stage)
    for start, stop in k.share_blocks(stage.images * stage.pixels, block):
        run(k, stage, start, stop)


@kernel
def take(
    k: Program,
    before: Stage,
    after: Stage,
    scratch: Array,
    block: Value,
    *,
    columns: tuple[int, ...],
    pitch: int,
) -> None:
    """Rearranges the channels. Where `columns` has -1, the result is zero."""
    source = k.own(scratch, 2 * block * pitch)
    target = source.after(block * pitch)
    begin(k, after)
    for start, stop in k.share_blocks(before.images * before.pixels, block):
        run(k, before, start, stop, source, pitch)
        for row in k.range(0, (stop - start) * pitch, pitch):
            for first in range(0, len(columns), LANES):
                wanted = [divmod(it, LANES) for it in (*columns[first:], *[-1] * LANES)[:LANES]]
                used = sorted({vector for vector, _ in wanted})
                loaded = [source[Lanes(row + it * LANES)] for it in used if it >= 0]
                loaded = [k.constant(0)] * (used[0] < 0) + loaded
                order = [used.index(vector) * LANES + lane for vector, lane in wanted]
                target[Lanes(row + first)] = pick(loaded, order)
        run(k, after, start, stop, target, pitch)


def begin(k: Program, stage: Stage) -> None:
    """Zero this thread's sums."""
    for code, _, places in stage.loops:
        for place, _, reach in code.sums:
            k.own(places[place].array, _rows(stage, reach) * places[place].pitch)


def run(
    k: Program,
    stage: Stage,
    start: Value,
    stop: Value,
    block: Array | None = None,
    pitch: int = 0,
) -> None:
    """Do the rows from `start` to `stop`. The first of them is the first of the `block`."""
    for code, width, places in stage.loops:
        located = [
            Place(block.after(it.offset - start * pitch), k.integer(pitch))
            if block and it.array is Memory.BLOCK
            else it._replace(array=it.array and it.array.after(it.offset))
            for it in places
        ]
        by_image = any(Reach.IMAGE in it for it in (*code.values, *code.sums))
        # On its own, a stage would wait for memory: going down columns hides its path.
        ahead = [] if block else _maps(code, located)
        for image, first, last in _strips(k, stage, start, stop, width, by_image):
            for vectors in _columns(k, code, width):
                _go_down(k, stage, code, located, vectors, image, k.range(first, last), ahead)
    k.free_registers()


def prefetcher(k: Program, upcoming: Sequence[Rows], work: Value) -> Callable[..., None]:
    """A kernel tells it which units of its `work` come next, and it fetches that part of the rows.

    So memory and arithmetic work at the same time.
    """
    streams = []
    for stage, start, count in upcoming:
        for code, width, places in stage.loops if stage else ():
            for array, pitch, _ in _maps(code, places):
                size = (count * pitch).where(pitch <= 2 * width)  # Not for a few columns.
                streams.append((array.after(start * pitch), size * _FINE // work + 1))

    def prefetch(done: Value, then: Value) -> None:
        for array, rate in streams:
            line = CACHE_LINE // ITEM_SIZES[array.dtype]
            first, last = (it * rate // (_FINE * line) for it in (done, then))
            for index in k.range(first, last):
                array.prefetch(index * line)

    return prefetch


def _maps(code: Code, places: list[Place]) -> list[Place]:
    """Those that a loop brings through the caches."""
    maps = [places[it[1]] for it in code.values if it[0] == "load" and it[2] is Reach.PIXEL]
    stores = [places[it] for it, _ in code.stores if isinstance(places[it].array, Array)]
    maps += [it for it in stores if not (code.streams and it.array.dtype == "float32")]
    return [it for it in maps if isinstance(it.array, Array)]


def _strips(
    k: Program, stage: Stage, start: Value, stop: Value, width: Value, by_image: bool
) -> Iterator[tuple[Value, Value, Value]]:
    """A few rows at a time, so that each channel's factors and sums stay in registers."""
    # In a narrow map a strip would grow so tall that its float32 sums lose digits.
    height, pixels = (k.integer(1024) // width.at_least(LANES)).at_least(8), stage.pixels
    images = k.range(start // pixels, (stop + pixels - 1) // pixels) if by_image else [start]
    for image in images:
        if by_image:
            start, stop = start.at_least(image * pixels), stop.at_most((image + 1) * pixels)
        for first, last in k.blocks(start, stop, height):
            yield image, first, last


def _columns(k: Program, code: Code, width: Value) -> Iterator[list[Lanes]]:
    """Only the last vector has a mask, which makes a store slow on AMD's AVX2."""
    step = LINE if code.streams else LANES  # A line must be streamed all at once.
    for column in k.range(0, width // step * step, step):
        yield [Lanes(column + it) for it in range(0, step, LANES)]
    for column in () if code.whole_vectors else k.range(width // step * step, width, step):
        yield [Lanes(column).below(width)]


def _go_down(
    k: Program,
    stage: Stage,
    code: Code,
    places: list[Place],
    vectors: list[Lanes],
    image: Value,
    rows: Iterator[Value],
    ahead: list[Place],
) -> None:
    row_of = {Reach.ALL: k.integer(0), Reach.IMAGE: image}
    known: list[tuple[Lanes, dict[int, Value]]] = [(c, {}) for c in vectors]

    def compute(c: Lanes, values: dict[int, Value]) -> None:
        """All that can be, with the rows that are known."""
        for position, (op, *operands) in enumerate(code.values):
            if position in values:
                continue
            if op == "literal":
                values[position] = k.constant(*operands)
            elif op == "count":
                values[position] = k.constant(0).widened() + places[operands[0]].offset
            elif op in ("load", "total"):
                place, reach, one_number = operands
                if reach in row_of:
                    array, pitch, _ = places[place]
                    line = array.after(row_of[reach] * pitch)
                    if op == "total":
                        values[position] = _total(k, line, c, _rows(stage, reach) * pitch)
                    else:
                        values[position] = line.broadcast(k.integer(0)) if one_number else line[c]
            elif all(it in values for it in operands):
                values[position] = PRIMITIVES[op](*map(values.get, operands))

    for it in known:
        compute(*it)
    sums = [(*it, k.variable(it[1][1] in _precise(code))) for it in product(known, code.sums)]
    for row in rows:
        row_of[Reach.PIXEL] = row
        for it in known:
            compute(*it)
        for array, pitch, _ in ahead:  # By two strips.
            array.prefetch(row * pitch + vectors[0].start + 2 * (pitch * 8).at_least(1024))
        for (place, value), (c, values) in product(code.stores, known):
            if array := places[place].array:
                is_block = isinstance(places[place].offset, int)
                if code.streams and array.dtype == "float32" and not is_block:
                    array.stream(row * places[place].pitch + c, values[value])
                else:
                    array[row * places[place].pitch + c] = values[value]
        for (_, values), (_, value, _), total in sums:
            total.value += values[value]
    for (c, _), (place, _, reach), total in sums:
        array, pitch, _ = places[place]
        array[(k.thread * _rows(stage, reach) + row_of[reach]) * pitch + c] += total.value


def _rows(stage: Stage, reach: Reach) -> Any:
    return 1 if reach is Reach.ALL else stage.images * (1 if reach is Reach.IMAGE else stage.pixels)


def _total(k: Program, copies: Array, c: Lanes, size: Value) -> Value:
    total = k.variable(copies.dtype == "float64")
    for thread in k.range(0, k.threads):
        total.value += copies[thread * size + c]
    return total.value


def _precise(code: Code) -> set[int]:
    """The values that are float64."""
    found: set[int] = set()
    for position, (op, *operands) in enumerate(code.values):
        if op == "widened" or (op in PRIMITIVES and not found.isdisjoint(operands)):
            found.add(position)
    return found
