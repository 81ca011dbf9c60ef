"""The graph of one call, found by running the model on stock Paddle."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import paddle
from paddle import Tensor, nn

from ppcomo.graph import operations
from ppcomo.graph.interception import intercepting, tensors_in
from ppcomo.graph.nodes import Graph
from ppcomo.graph.recording import Recorder, Result, Unsupported
from ppcomo.utils.hooks import named_layers


@dataclass
class Trace(Graph):
    """Node 0 is the images. What doesn't depend on them is an input, with its value."""

    layers: dict[int, tuple[str, ...]] = field(default_factory=dict)
    """For each operation, the names of the layers whose `forward` it ran in, outermost first."""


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


def trace(model: nn.Layer, images: Tensor) -> Trace:
    """What `model` does to `images` in evaluation mode. It is left as it was."""
    tracer = _Tracer(images)
    with ExitStack() as stack, evaluating(model), paddle.no_grad(), intercepting(tracer.run):
        for name, layer in named_layers(model, include_self=True).items():
            stack.callback(layer.register_forward_pre_hook(partial(tracer.enter, name)).remove)
            leaving = layer.register_forward_post_hook(tracer.leave)
            stack.callback(leaving.remove)
            layer._forward_post_hooks.move_to_end(leaving._hook_id, last=False)
        outputs = model(images)
    tracer.graph.outputs = [tracer.position(it) for it in tensors_in(outputs)]
    return tracer.graph


class _Tracer(Recorder):
    graph: Trace

    def __init__(self, images: Tensor) -> None:
        super().__init__()
        self.graph = Trace()
        self.position(images)
        self._traced = {id(images): images}  # Held, so that no other tensor gets the same `id`.
        self._layers: tuple[str, ...] = ()

    def enter(self, name: str, *_: Any) -> None:
        self._layers += (name,)

    def leave(self, *_: Any) -> None:
        self._layers = self._layers[:-1]

    def run(self, name: str, function: Callable, arguments: tuple, options: dict[str, Any]) -> Any:
        operands, count = list(tensors_in((arguments, options))), len(self.graph.nodes)
        returned = function(*arguments, **options)
        if name == "place" or not any(id(it) in self._traced for it in operands):
            return returned
        tensors = list(tensors_in(returned))
        try:
            results = operations.record(self, name, arguments, options)
            results = [results] if isinstance(results, Result) else list(filter(None, results))
        except Unsupported as why:
            tensors = tensors or operands[:1]  # It may have read or changed that one.
            results = [self.add("unknown", operands, it.shape, name, str(why)) for it in tensors]
        for tensor, result in zip(tensors, results, strict=False):
            self._traced[id(tensor)], self.positions[id(tensor)] = tensor, result.position
        self.graph.layers |= dict.fromkeys(range(count, len(self.graph.nodes)), self._layers)
        return returned
