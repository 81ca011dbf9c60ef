"""Which layer feeds which in any Paddle model, found by running it.

Hooks see the layers but not what happens between them (`+`, `F.relu`, `F.max_pool2d`). So each
layer's output is cut loose from its past, and autograd tells which outputs a later tensor reads.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import paddle
from paddle import Tensor, nn

from ppcomo.arch.como import COMO
from ppcomo.utils.hooks import forward_hooks, named_layers


@dataclass(eq=False)
class Call:
    """One run of a layer."""

    name: str
    layer: nn.Layer
    reads: tuple[int, ...]
    """The shape of its input, without the batch. For a layer made of others, of its result."""
    makes: tuple[int, ...]
    sources: list["Call"]
    """The calls whose outputs it reads. Empty for a layer that reads only the image."""
    direct: bool
    """Whether it reads its one source's output untouched."""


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


def record_calls(model: nn.Layer, images: Tensor) -> list[Call]:
    """The calls in the order in which they end. The model is left as it was."""
    calls: list[Call] = []
    origins: list[Tensor] = []
    handed_on: list[Tensor] = []

    def sources_of(tensor: Tensor) -> list[Call]:
        if tensor.stop_gradient or not calls:
            return []
        gradients = paddle.grad(tensor, origins, retain_graph=True, allow_unused=True)
        return [call for call, it in zip(calls, gradients, strict=True) if it is not None]

    def note(name: str, layer: nn.Layer, inputs: tuple[Any, ...], output: Any) -> Tensor | None:
        if not isinstance(output, Tensor) or not paddle.is_floating_point(output):
            return None
        if any(output is known for known in handed_on):
            return None
        whole = isinstance(layer, COMO) or not layer.sublayers()
        read = inputs[0] if whole and len(inputs) == 1 and isinstance(inputs[0], Tensor) else output
        direct = any(read is known for known in handed_on)
        shapes = tuple(read.shape[1:]), tuple(output.shape[1:])
        calls.append(Call(name, layer, *shapes, sources_of(read), direct))
        origins.append(output.detach())
        origins[-1].stop_gradient = False
        handed_on.append(origins[-1].clone())  # A leaf would refuse in-place operations.
        return handed_on[-1]

    layers = named_layers(model, include_self=True)
    hidden = {id(part) for it in layers.values() if isinstance(it, COMO) for part in it.sublayers()}
    watched = {name: it for name, it in layers.items() if id(it) not in hidden}
    with forward_hooks(watched, note), evaluating(model), paddle.set_grad_enabled(True):
        model(images)
    return calls
