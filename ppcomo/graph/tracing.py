"""The graph of one call, found by running the model on stock Paddle."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor, nn

from ppcomo.graph import operations
from ppcomo.graph.batch_size import watching_batch_size
from ppcomo.graph.interception import intercepting, tensors_in
from ppcomo.graph.nodes import Graph, Shape
from ppcomo.graph.recording import Recorder, Result, Unsupported
from ppcomo.utils.hooks import named_layers

BATCH_SIZE_TEST = "a test of the batch size"
_READ_ONLY_THE_SHAPE = ("shape", "shape64", "numel", "full_like", "empty_like")


class Call(NamedTuple):
    """One run of a layer's `forward`, without its hooks. The numbers are positions in the graph."""

    name: str
    layer: nn.Layer
    input: int
    output: int
    nodes: range


@dataclass
class Trace(Graph):
    """Node 0 is the images. What doesn't depend on them is an input, with its value."""

    calls: list[Call] = field(default_factory=list)
    """In the order in which they end. Of several inputs or outputs, each has the first."""
    users: dict[int, set[str]] = field(default_factory=dict)
    """By a tensor's `id`, the layers whose own code read it, in the graph or outside."""
    may_branch: bool = False
    """Whether Python saw the data or the batch size, so that other images may take another path."""

    def unknowns(self) -> Iterator[tuple[str, Call | None]]:
        """Each `unknown` node's operation, with the innermost call that it ran in."""
        for position, node in enumerate(self.nodes):
            if node.op == "unknown":
                yield node.settings[0], next((c for c in self.calls if position in c.nodes), None)


@contextmanager
def evaluating(model: nn.Layer) -> Iterator[None]:
    """Evaluation mode, after which each layer is in the mode that it had."""
    modes = [(layer, layer.training) for layer in model.sublayers(include_self=True)]
    try:
        for layer, _ in modes:
            layer.training = False
        yield
    finally:
        for layer, mode in modes:
            layer.training = mode


def noise(shape: Shape, dtype: Any = "float32") -> Tensor:
    """Images to trace with. Drawing them leaves Paddle's random state alone."""
    return paddle.to_tensor(np.random.default_rng(0).standard_normal(shape), dtype)


def trace(model: nn.Layer, images: Tensor, *, any_batch_size: bool = False) -> Trace:
    """What `model` does to `images` in evaluation mode. It is left as it was.

    With `any_batch_size`, a test of the batch size in Python becomes an `unknown` node.
    """
    tracer = _Tracer(images)
    with ExitStack() as stack, evaluating(model), paddle.no_grad(), intercepting(tracer.run):
        if any_batch_size:
            stack.enter_context(watching_batch_size(tracer.is_traced, tracer.note_batch_size))
        for name, layer in named_layers(model, include_self=True).items():
            stack.callback(layer.register_forward_pre_hook(partial(tracer.enter, name)).remove)
            leaving = layer.register_forward_post_hook(partial(tracer.leave, name))
            stack.callback(leaving.remove)
            layer._forward_post_hooks.move_to_end(leaving._hook_id, last=False)
        outputs = model(images)
    tracer.graph.outputs = [tracer.position(it) for it in tensors_in(outputs)]
    return tracer.graph


def trace_any_batch(model: nn.Layer, image_shape: Shape) -> Trace:
    """The one graph that serves every batch size. In its shapes, -1 grows with the batch."""
    two, one = (trace(model, noise((n, *image_shape)), any_batch_size=True) for n in (2, 1))
    for operation, call in two.unknowns():
        raise Unsupported(f"{(call and call.name) or 'the model'} runs {operation}")
    same = len(one.nodes) == len(two.nodes) and one.outputs == two.outputs
    for position, (small, large) in enumerate(zip(one.nodes, two.nodes, strict=False)):
        sizes = zip_longest(small.shape, large.shape, fillvalue=0)
        shape = tuple(-1 if 2 * m == n else n for m, n in sizes)
        same &= small == large._replace(shape=small.shape) and shape.count(-1) <= 1
        same &= all(n in (m, -1) for m, n in zip_longest(small.shape, shape))
        if same and position and position in two.values:
            values = one.values[position], two.values[position]
            same = values[0] is values[1] or np.array_equal(*values)
        two.nodes[position] = large._replace(shape=shape)
    if not same:
        raise Unsupported("what the model runs depends on the batch size, or on chance")
    return two


class _Tracer(Recorder):
    graph: Trace

    def __init__(self, images: Tensor) -> None:
        super().__init__()
        self.graph = Trace()
        self._images = Result(self.position(images), tuple(images.shape))
        self._traced = {id(images): weakref.ref(images)}
        self._running: list[tuple[str, int | None, int]] = [("", None, 0)]

    def is_traced(self, tensor: Tensor) -> bool:
        return id(tensor) in self._traced

    def note_batch_size(self) -> None:
        self.graph.may_branch = True
        self.add("unknown", [self._images], (), BATCH_SIZE_TEST, "it runs in Python")

    def enter(self, name: str, _layer: nn.Layer, inputs: tuple) -> None:
        self._running.append((name, self._first(inputs), len(self.graph.nodes)))

    def leave(self, name: str, layer: nn.Layer, _inputs: tuple, outputs: Any) -> None:
        while (entry := self._running.pop())[0] != name:
            pass  # That layer raised an error, which this one caught.
        _, source, start = entry
        if (output := self._first(outputs)) is not None:
            nodes = range(start, len(self.graph.nodes))
            if source is None:  # It was given by keyword.
                source = next((it for n in nodes for it in self.graph.nodes[n].inputs), output)
            self.graph.calls.append(Call(name, layer, source, output, nodes))

    def _first(self, value: Any) -> int | None:
        return next(map(self.position, tensors_in(value)), None)

    def run(self, name: str, function: Callable, arguments: tuple, options: dict[str, Any]) -> Any:
        operands: list[Any] = tensors_in((arguments, options))
        for it in operands:
            self.graph.users.setdefault(id(it), set()).add(self._running[-1][0])
        returned = function(*arguments, **options)
        if name == "place" or not any(map(self.is_traced, operands)):
            return returned
        tensors = operands[:1] if returned is None else tensors_in(returned)  # As `copy_`.
        try:
            results = operations.record(self, name, arguments, options)
            results = [results] if isinstance(results, Result) else list(filter(None, results))
        except Unsupported as why:
            self.graph.may_branch |= not tensors
            sources = [self._images] if name in _READ_ONLY_THE_SHAPE else operands
            shapes = [it.shape for it in tensors] or [()]
            results = [self.add("unknown", sources, it, name, str(why)) for it in shapes]
        for tensor, result in zip(tensors, results, strict=False):
            if not paddle.is_floating_point(tensor):
                result = self.add("detach", [result], result.shape)
            self.positions[id(tensor)] = result.position
            self._traced[id(tensor)] = weakref.ref(tensor, partial(self._forget, id(tensor)))
        return returned

    def _forget(self, key: int, _reference: Any) -> None:
        """The tensor has been freed, and another may get its `id`."""
        del self._traced[key], self.positions[key]
