"""Turns formulas into stages, and hands each to a kernel with its operand in cache, if any."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from math import ceil, prod
from typing import Any

from ppcomo.onednn.buffer import Buffer, planning
from ppcomo.onednn.formula import Formula, Shape, join, stored, total
from ppcomo.onednn.kernels import stages
from ppcomo.onednn.kernels.stages import Code, Loop, Memory, Place, Reach, Stage
from ppcomo.onednn.kernels.values import LANES, LINE
from ppcomo.onednn.library import threads
from ppcomo.onednn.schedule import IfRead, Schedule

BLOCK_NUMBERS = 2**14
"""In a block of rows that several loops go over, one after the other."""
STREAMED_NUMBERS = 2_500_000
"""A larger map would have left the caches by the time that it is read."""

Stores = list[tuple[Formula, Place]]
Sums = list[tuple[Formula, Buffer]]


@dataclass
class _Producer:
    """A call that leaves each block of its `product` to the stage `after`."""

    product: Buffer
    after: Stage
    only_stores: bool = True


class Fuser(Schedule):
    """A schedule that also knows the precision in which maps are stored."""

    def __init__(self, dtype: str) -> None:
        super().__init__()
        self.dtype = dtype


def dtype_for(shape: Shape) -> str:
    """Vectors, such as a gate's or the logits, are always float32."""
    return planning.get().dtype if prod(shape[1:3]) > 1 else "float32"


def store(*formulas: Formula, also: Sequence[tuple[Formula, Formula]] = ()) -> None:
    """Compute those that are not stored yet, in one pass. `also` pairs values with old ones."""
    buffers = {it: Buffer.empty(it.shape, dtype_for(it.shape)) for it in formulas if not it.place}
    stores: Any = [(new, old.place) for new, old in also]
    _evaluate(stores + [(it, Place(buffer, it.width)) for it, buffer in buffers.items()], [])
    for formula, buffer in buffers.items():
        _note(formula, buffer)


def dense(formula: Formula, dtype: str | None = None) -> Buffer:
    """A buffer that holds just `formula`."""
    dtype, place = dtype or dtype_for(formula.shape), formula.place
    if place and (place.array.size, place.array.dtype) == (prod(formula.shape), dtype):
        return replace(place.array, shape=formula.shape)
    buffer = Buffer.empty(formula.shape, dtype)
    _evaluate([(formula, Place(buffer, formula.width))], [])
    if dtype == dtype_for(formula.shape):
        _note(formula, buffer)
    return buffer


def sums(*formulas: Formula, images: int = 1) -> list[Formula]:
    """Each channel's sum over the pixels: of all the images, or of each."""
    split = [
        [(it, Buffer.empty((threads(), images, it.width), "float64")) for _, it in formula.parts()]
        for formula in formulas
    ]
    _evaluate([], [pair for pairs in split for pair in pairs])
    return [join([total(to, (images, 1, 1, it.width)) for it, to in pairs]) for pairs in split]


def filling(formula: Formula, every_row: bool = True) -> Stage:
    """A stage that puts `formula` in a kernel's block. To keep any, it must see every row."""
    for it in list(formula.walk()):
        if it.keep and not every_row:
            store(it)
    _store_broadcast([formula])
    return _stage(formula.shape, _loops([(formula, Place(Memory.BLOCK, 0))], []))


def produce(shape: Shape, launch: Callable[[Stage], None]) -> Formula:
    """The result of a kernel that takes a stage to store it. More work may join that stage."""
    schedule, product = planning.get(), Buffer.empty(shape, dtype_for(shape))
    after = _stage(shape, _loops([_itself(product)], [], product))
    launch(after)
    schedule.open[len(schedule.calls) - 1] = _Producer(product, after)
    return stored(product)


def is_fused(formula: Formula) -> bool:
    """Whether, computed now, it would join an earlier kernel."""
    return _producer([formula], []) is not None


def _itself(buffer: Buffer) -> tuple[Formula, Place]:
    return stored(buffer), Place(buffer, buffer.shape[3])


def _note(formula: Formula, buffer: Buffer) -> None:
    for offset, part in formula.parts():
        part.place = part.place or Place(buffer, formula.width, offset)
    formula.place = Place(buffer, formula.width)


def _store_broadcast(formulas: list[Formula]) -> None:
    """What many pixels share is computed once, beforehand."""
    size, small = formulas[0].shape[:3], dict[Shape, dict[Formula, None]]()
    for parent in (it for formula in formulas for it in formula.walk()):
        for it in parent.operands if parent.shape[:3] == size and not parent.place else ():
            is_ready = it.place or it.op in ("literal", "count", "lt", "gt", "ge", "and", "beats")
            if not is_ready and it.shape != parent.shape and parent.op != "join":
                small.setdefault(it.shape[:3], {})[it] = None
    for group in small.values():
        store(*group)


def _evaluate(stores: Stores, summed: Sums) -> None:
    formulas = [formula for formula, _ in (*stores, *summed)]
    if not formulas:
        return
    _store_broadcast(formulas)
    schedule, shape = planning.get(), formulas[0].shape
    position = _producer(formulas, [place.array for _, place in stores])
    if position is not None:
        producer = schedule.open[position]
        if producer.only_stores:  # It can do that in the same loop.
            stores = [_itself(producer.product), *stores]
            producer.after.loops.clear()
            producer.only_stores = False
        loops = _loops(stores, summed, producer.product)
        producer.after.loops.extend(loops)
        schedule.touch(position, loops)
        return
    loops = _loops(stores, summed)
    stages.elementwise(_stage(shape, loops), ceil(BLOCK_NUMBERS / shape[3]))
    if len(loops) == 1:
        schedule.calls[-1].overwrites = list(_overwritable(loops[0]))


def _producer(formulas: list[Formula], targets: list[Buffer]) -> int | None:
    """The last call to touch the operands, if it makes one of them and can take on the work."""
    schedule, size = planning.get(), formulas[0].shape[:3]
    leaves = [it for formula in formulas for it in formula.walk() if it.place or it.op == "total"]
    reads = [(it, (it.place or it.detail).array) for it in leaves]
    buffers = [*targets, *(buffer for _, buffer in reads)]
    position = max((schedule.last.get(it.owner, -1) for it in buffers), default=-1)
    if position not in schedule.open:
        return None
    # Of what the call itself writes, only the block's own rows are ready.
    fresh = [(it, buffer) for it, buffer in reads if schedule.first.get(buffer.owner) == position]
    fresh = [(it, buffer) for it, buffer in fresh if buffer.owner not in schedule.outside]
    aligned = all(it.place and it.shape[:3] == buffer.shape[:3] == size for it, buffer in fresh)
    product = schedule.open[position].product
    return position if aligned and any(buffer == product for _, buffer in fresh) else None


def _stage(shape: Shape, loops: list[Loop]) -> Stage:
    return Stage(shape[0], shape[1] * shape[2], loops)


def _loops(stores: Stores, summed: Sums, in_block: Buffer | None = None) -> list[Loop]:
    """One for each width, so that what the results share is read and computed once."""
    by_shape: dict[Shape, tuple[Stores, Sums]] = {}
    for formula, place in stores:
        for offset, part in formula.parts():
            target = place._replace(offset=place.offset + offset)
            by_shape.setdefault(part.shape, ([], []))[0].append((part, target))
    for formula, buffer in summed:
        by_shape.setdefault(formula.shape, ([], []))[1].append((formula, buffer))
    return [_loop(shape, *work, in_block) for shape, work in by_shape.items()]


def _loop(shape: Shape, stores: Stores, summed: Sums, in_block: Buffer | None) -> Loop:
    places: list[Place] = []
    values: dict[tuple, int] = {}
    positions: dict[Formula, int] = {}

    def index(place: Place) -> int:
        if place not in places:
            places.append(place)
        return places.index(place)

    def reach(size: Shape) -> Reach:
        if size[:3] == shape[:3]:
            return Reach.PIXEL
        return Reach.IMAGE if size[0] > 1 else Reach.ALL

    def instruction(it: Formula) -> tuple:
        if it.place:
            is_near = it.place.array == in_block
            place = it.place._replace(array=Memory.BLOCK) if is_near else it.place
            return "load", index(place), reach(it.shape), it.width < shape[3]
        if it.op == "total":
            return "total", index(it.detail), reach(it.shape), False
        if it.op in ("count", "literal"):
            return it.op, index(it.detail) if it.op == "count" else it.detail
        return it.op, *map(positions.get, it.operands)

    seen: set[Formula] = set()
    needed = [it for formula, _ in (*stores, *summed) for it in formula.walk(seen)]
    for it in needed:
        positions[it] = values.setdefault(instruction(it), len(values))
    results = [formula for formula, place in stores if place.array is not Memory.BLOCK]
    for it in needed:
        if it.keep and not it.place and it.shape == shape and it not in results:
            _note(it, Buffer.empty(shape, dtype_for(shape)))
            stores = [*stores, (it, it.place)]  # type: ignore[list-item]
    is_aligned = all(it.pitch % LINE == it.offset % LINE == 0 for _, it in stores)
    code = Code(
        tuple(values),
        tuple((index(_if_read(place)), positions[it]) for it, place in stores),
        tuple(
            (
                index(Place(to, it.width)),
                positions[it],
                Reach.IMAGE if to.shape[1] > 1 else Reach.ALL,
            )
            for it, to in summed
        ),
        shape[3] % LANES == 0,
        shape[3] % LINE == 0 and prod(shape) > STREAMED_NUMBERS and is_aligned,
    )
    return Loop(code, shape[3], places)


def _if_read(place: Place) -> Place:
    return place if place.array is Memory.BLOCK else place._replace(array=IfRead(place.array))


def _overwritable(loop: Loop) -> Iterable[tuple[Any, Any]]:
    """Each result, with each operand that is read just where that is written."""

    def uses(kind: type) -> dict[Any, set]:
        found: dict[Any, set] = {}
        for array, pitch, offset in (it for it in loop.places if isinstance(it.array, kind)):
            it = array.buffer if kind is IfRead else array
            found.setdefault(it.owner, set()).add(
                (it.shape, it.dtype, it.owner.size, pitch, offset)
            )
        return found

    operands = uses(Buffer).items()
    return [(new, old) for new, a in uses(IfRead).items() for old, b in operands if a == b]
