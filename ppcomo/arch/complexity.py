"""A Paddle model's size and cost, measured by running it."""

import math
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import paddle
from paddle import Tensor, nn

from ppcomo.arch.dataflow import evaluating
from ppcomo.blueprints.cost import Cost


@dataclass
class LayerCost(Cost):
    output: tuple[int, ...] = ()


def measure(model: nn.Layer, image_size: int) -> dict[str, LayerCost]:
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
    with ExitStack() as stack, evaluating(model), paddle.no_grad():
        for layer in layers:
            stack.callback(layer.register_forward_post_hook(note).remove)
        model(paddle.zeros([1, 3, image_size, image_size]))

    def cost(layer: nn.Layer) -> LayerCost:
        inside = [flops.get(named[id(part)]) for part in layer.sublayers(include_self=True)]
        counted = [count for count in inside if count is not None]
        parameters = sum(math.prod(p.shape) for p in layer.parameters() if not p.stop_gradient)
        return LayerCost(parameters, sum(counted), len(counted), outputs[named[id(layer)]])

    return {named[id(layer)]: cost(layer) for layer in layers if named[id(layer)] in outputs}
