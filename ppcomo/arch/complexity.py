"""A Paddle model's size and cost, measured by running it."""

import math
from dataclasses import dataclass
from typing import Any

import paddle
from paddle import Tensor, nn


@dataclass(frozen=True)
class Cost:
    parameters: int
    """Trainable ones."""
    flops: int
    """Twice the multiply-adds of convolutions and linear layers, for one image."""
    layers: int
    """Convolutions and linear layers. A COMO layer counts once."""
    output: tuple[int, ...]


def measure(model: nn.Layer, image_size: int) -> dict[str, Cost]:
    """The cost of each layer that runs, under its name. The whole model's name is ''."""
    named = {id(layer): name for name, layer in model.named_sublayers(include_self=True)}
    flops: dict[str, int] = {}
    outputs: dict[str, tuple[int, ...]] = {}

    def note(layer: nn.Layer, inputs: Any, output: Tensor) -> None:
        name = named[id(layer)]
        outputs[name] = tuple(getattr(output, "shape", [1])[1:])
        if isinstance(layer, nn.Conv2D | nn.Linear):
            channels = layer.weight.shape[0 if isinstance(layer, nn.Conv2D) else 1]
            uses = math.prod(output.shape) // channels
            flops[name] = flops.get(name, 0) + 2 * uses * math.prod(layer.weight.shape)

    layers = model.sublayers(include_self=True)
    modes = [layer.training for layer in layers]
    hooks = [layer.register_forward_post_hook(note) for layer in layers]
    try:
        model.eval()
        with paddle.no_grad():
            model(paddle.zeros([1, 3, image_size, image_size]))
    finally:
        for layer, hook, mode in zip(layers, hooks, modes, strict=True):
            layer.training = mode
            hook.remove()

    def cost(layer: nn.Layer) -> Cost:
        inside = [flops.get(named[id(part)]) for part in layer.sublayers(include_self=True)]
        counted = [count for count in inside if count is not None]
        parameters = sum(math.prod(p.shape) for p in layer.parameters() if not p.stop_gradient)
        return Cost(parameters, sum(counted), len(counted), outputs[named[id(layer)]])

    return {named[id(layer)]: cost(layer) for layer in layers if named[id(layer)] in outputs}
