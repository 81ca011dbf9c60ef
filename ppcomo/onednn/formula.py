"""A map as a formula over stored maps. Nothing is computed until some kernel reads it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

from ppcomo.onednn.buffer import Buffer
from ppcomo.onednn.kernels.stages import Place

Shape = tuple[int, ...]
"""NHWC. Formulas broadcast against each other, over the batch, the pixels or the channels."""


def _operator(op: str, swap: bool = False) -> Callable[..., Formula]:
    return lambda *operands: apply(op, *operands[:: -1 if swap else 1])


@dataclass(eq=False)
class Formula:
    op: str
    """One of `stages.PRIMITIVES`, `join` for parts side by side, or a kind of leaf."""
    operands: tuple[Formula, ...]
    shape: Shape
    detail: Any = None
    place: Place | None = None
    """Where it has been stored. From then on it is read from there."""
    keep: bool = False
    """Whether the first kernel to compute it should also store it."""
    _slices: dict[tuple[int, int], Formula] = field(default_factory=dict)

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("mul")
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swap=True)
    __truediv__, __rtruediv__ = _operator("truediv"), _operator("truediv", swap=True)
    __lt__, __gt__, __ge__, __and__ = map(_operator, ("lt", "gt", "ge", "and"))
    at_least, at_most, beats, widened = map(_operator, ("at_least", "at_most", "beats", "widened"))
    exp, log, sqrt, abs, copy = map(_operator, ("exp", "log", "sqrt", "fabs", "identity"))

    def where(self, condition: Formula, otherwise: Formula | float = 0) -> Formula:
        return apply("where", self, condition, otherwise)

    @property
    def width(self) -> int:
        return self.shape[3]

    def spread(self, shape: Shape) -> Formula:
        """Broadcast to `shape`."""
        return self if shape == self.shape else apply("identity", self, shape=shape)

    def columns(self, start: int, stop: int) -> Formula:
        """Some of the channels."""
        shape = *self.shape[:3], stop - start
        if self.width in (1, stop - start):
            return self
        if self.place:
            return Formula("load", (), shape, None, _shifted(self.place, start))
        if self.op == "join":
            parts = ((max(start - at, 0), min(stop - at, it.width), it) for at, it in self.parts())
            return join([it.columns(first, last) for first, last, it in parts if first < last])
        if (start, stop) not in self._slices:
            operands = tuple(it.columns(start, stop) for it in self.operands)
            detail = _shifted(self.detail, start) if self.op == "total" else self.detail
            self._slices[start, stop] = Formula(self.op, operands, shape, detail)
        return self._slices[start, stop]

    def parts(self) -> list[tuple[int, Formula]]:
        """Each with its first channel. Only a `join` has several."""
        parts = self.operands if self.op == "join" and not self.place else (self,)
        return list(zip(accumulate((it.width for it in parts), initial=0), parts, strict=False))

    def walk(self, seen: set[Formula] | None = None) -> Iterator[Formula]:
        """All that has to be read or computed for it, operands first."""
        seen = set() if seen is None else seen
        if self not in seen:
            seen.add(self)
            for operand in () if self.place else self.operands:
                yield from operand.walk(seen)
            yield self

    def sources(self) -> set[Any]:
        """The memory of the maps that it reads, not counting those that it broadcasts."""
        stored = (it for it in self.walk() if it.shape[:3] == self.shape[:3])
        return {it.place.array.owner for it in stored if it.place}


def stored(buffer: Buffer) -> Formula:
    return Formula("load", (), buffer.shape, None, Place(buffer, buffer.shape[3]))


def literal(number: float, shape: Shape = (1, 1, 1, 1)) -> Formula:
    """A constant of the generated code."""
    return Formula("literal", (), shape, float(number))


def count(number: int) -> Formula:
    """A size, in float64. It is an argument of the kernel, which so serves every size."""
    return Formula("count", (), (1, 1, 1, 1), Place(None, 0, number))


def total(copies: Buffer, shape: Shape) -> Formula:
    """The sum of a copy for each thread. Their rows may be padded."""
    return Formula("total", (), shape, Place(copies, copies.shape[-1]))


def join(parts: Sequence[Formula]) -> Formula:
    """Side by side. Nothing but another `join` has one as an operand."""
    flat = tuple(it for part in parts for _, it in part.parts())
    shape = *flat[0].shape[:3], sum(it.width for it in flat)
    return flat[0] if len(flat) == 1 else Formula("join", flat, shape)


def apply(op: str, *given: Formula | float, shape: Shape | None = None) -> Formula:
    operands = [it if isinstance(it, Formula) else literal(it) for it in given]
    shape = shape or tuple(map(max, zip(*(it.shape for it in operands), strict=True)))
    cuts = sorted({at for it in operands for at, _ in it.parts()} | {shape[3]})
    if len(cuts) > 2:
        return join(
            [
                apply(op, *(it.columns(a, b) for it in operands), shape=(*shape[:3], b - a))
                for a, b in pairwise(cuts)
            ]
        )
    terms = [it for it in operands if (it.op, it.detail) != ("literal", 0)]
    if op == "add" and len(terms) == 1:
        return terms[0].spread(shape)
    return Formula(op, tuple(operands), shape)


def _shifted(place: Place, columns: int) -> Place:
    return place._replace(offset=place.offset + columns)
