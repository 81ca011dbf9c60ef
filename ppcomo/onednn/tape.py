"""A small autograd over formulas. Like the forward pass, its backward pass is only written down."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ppcomo.onednn.formula import Formula, Shape, stored
from ppcomo.onednn.fusion import dense, store, sums

MOST_SOURCES, MOST_OPERATIONS = 4, 80
"""In one formula. A longer one is stored, or a residual stream would grow without end."""

Backward = Callable[[Formula], Sequence[Formula | None]]
"""From the gradient of a result, those of the inputs."""


@dataclass(eq=False)
class Map:
    data: Formula
    learns: bool = False
    """Whether it needs a gradient."""
    gradient: Formula | None = None

    def add_gradient(self, term: Formula) -> None:
        term = _summed_to(term, self.data.shape)
        self.gradient = bounded(self.gradient + term if self.gradient else term)


class Tape:
    def __init__(self) -> None:
        self._steps: list[tuple[Map, Backward, Sequence[Map]]] = []

    def record(self, data: Formula, backward: Backward, *inputs: Map) -> Map:
        result = Map(bounded(data), any(it.learns for it in inputs))
        if result.learns:
            self._steps.append((result, backward, inputs))
        return result

    def backward(self) -> None:
        for result, backward, inputs in reversed(self._steps):
            if result.gradient:
                for source, term in zip(inputs, backward(result.gradient), strict=True):
                    if term and source.learns:
                        source.add_gradient(term)


def bounded(formula: Formula) -> Formula:
    parts = [it for _, it in formula.parts()]
    if len(parts) > 2 * MOST_SOURCES or any(
        len(it.sources()) > MOST_SOURCES or len(list(it.walk())) > MOST_OPERATIONS for it in parts
    ):
        store(formula)
    return formula


def _summed_to(term: Formula, shape: Shape) -> Formula:
    """The gradient of an operand that was broadcast from `shape`."""
    if term.shape[:3] != shape[:3]:
        store(term := sums(term, images=shape[0])[0])
    if term.shape != shape:  # One number served all the channels.
        store(term := sums(stored(replace(dense(term), shape=(term.width, 1, 1, 1))))[0])
    return term
