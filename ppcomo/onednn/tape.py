"""A small autograd over NHWC buffers, so that a whole network is one node of Paddle's."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import paddle
from paddle import Tensor

from ppcomo.onednn.buffer import Buffer
from ppcomo.onednn.kernels.elementwise import add_to


@dataclass(slots=True)
class Gradient:
    """The terms of a map's gradient. Whoever takes one may overwrite it."""

    terms: list[Buffer] = field(default_factory=list)

    def add(self, term: Buffer) -> None:
        self.terms.append(term)

    def take(self, at_most: int = 1) -> list[Buffer]:
        """The terms, summed down to `at_most`: some kernels can add two as they read."""
        terms, self.terms = self.terms, []
        while len(terms) > at_most:
            add_to(terms[0], terms.pop(), terms[0].size)
        return terms


@dataclass(slots=True)
class Map:
    """An NHWC map and, if anything before it trains, the place for its gradient."""

    data: Buffer
    gradient: Gradient | None = None


class Tape:
    """The backward steps of one forward pass."""

    def __init__(self, recording: bool) -> None:
        self.recording = recording
        self._steps: list[Callable[[], None]] = []
        self._trained: dict[int, Tensor] = {}
        self._gradients: dict[int, list[Tensor]] = {}

    def trains(self, parameter: Tensor | None) -> bool:
        return self.recording and parameter is not None and not parameter.stop_gradient

    def record(
        self, y: Buffer, backward: Callable[..., None], *inputs: Map | Tensor | None, terms: int = 1
    ) -> Map:
        """`y` as a map. If any of `inputs` needs it, `backward` gets y's gradient, in `terms`."""
        trained = {id(it): it for it in inputs if not isinstance(it, Map) and self.trains(it)}
        if not trained and not any(isinstance(it, Map) and it.gradient for it in inputs):
            return Map(y)
        self._trained |= trained
        gradient = Gradient()
        self._steps.append(lambda: backward(*gradient.take(terms)))
        return Map(y, gradient)

    def new_gradient(self, parameter: Tensor) -> Buffer:
        """Memory for the caller to fill with a term of `parameter`'s gradient."""
        term = paddle.empty(parameter.shape, "float32")
        self._gradients.setdefault(id(parameter), []).append(term)
        return Buffer.of_tensor(term)

    def add_gradient(self, parameter: Tensor | None, term: np.ndarray) -> None:
        if self.trains(parameter):
            np.asarray(self.new_gradient(parameter))[...] = term

    def close(self) -> tuple[list[Tensor], Callable[[], list[Tensor]]]:
        """The parameters in use, and the backward pass: it frees maps and returns their gradients.

        The steps refer to the tape, so it gives them up: a cycle would keep their maps alive.
        """
        steps, self._steps = self._steps, []
        parameters = list(self._trained.values())

        def backward() -> list[Tensor]:
            while steps:
                steps.pop()()
            terms = (self._gradients.pop(id(parameter)) for parameter in parameters)
            return [sum(rest, first) for first, *rest in terms]

        return parameters, backward
