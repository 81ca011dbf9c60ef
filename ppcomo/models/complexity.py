"""The size and the work of a network: counted from its blueprint, or else measured on a run."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ppcomo.blueprints import parts
from ppcomo.blueprints.activations import Activation
from ppcomo.blueprints.registry import MODELS
from ppcomo.utils.frameworks import framework_name
from ppcomo.utils.hooks import forward_hooks, named_layers
from ppcomo.utils.settings import validate

Map = tuple[int, int]
"""Height and width."""


@dataclass
class Cost:
    parameters: int = 0
    """Trainable ones."""
    flops: int = 0
    """Twice the multiply-adds of convolutions and linear layers, for one image."""
    layers: int = 0
    """Convolutions and linear layers. A COMO layer counts once."""
    output: tuple[int, ...] = field(default=(), compare=False)
    """The shape of a measured layer's output."""

    def add(self, weights: int, others: int, uses: int = 1) -> None:
        self.layers += weights > 0
        self.parameters += weights + others
        self.flops += 2 * weights * uses


def network_cost(name: str, size: Map, options: dict[str, Any]) -> Cost | None:
    """A blueprint needs no framework. None for a user's PyTorch module."""
    model = MODELS[name]
    checked = validate(model.options, {"image_size": max(size), **options})
    network = model.make(checked)
    if isinstance(network, dict):
        return count(network, *size)
    return measure(network, checked.image_size)[""] if framework_name(network) == "paddle" else None


def measure(model: Any, image_size: int) -> dict[str, Cost]:
    """The cost of each layer of a Paddle model that runs, by its name. The whole model's is ''."""
    import paddle

    from ppcomo.graph.tracing import evaluating

    layers = named_layers(model, include_self=True)
    outputs: dict[Any, tuple[int, ...]] = {}
    uses: dict[Any, int] = {}

    def note(name: str, layer: Any, inputs: Any, output: Any) -> None:
        outputs[layer] = shape = tuple(getattr(output, "shape", [1]))
        if isinstance(layer, paddle.nn.Conv2D | paddle.nn.Linear):
            channels = layer.weight.shape[isinstance(layer, paddle.nn.Linear)]
            uses[layer] = uses.get(layer, 0) + math.prod(shape) // channels

    with forward_hooks(layers, note), evaluating(model), paddle.no_grad():
        model(paddle.zeros([1, 3, image_size, image_size]))

    costs = {name: Cost(output=outputs[it][1:]) for name, it in layers.items() if it in outputs}
    for name, cost in costs.items():
        for part in uses.keys() & layers[name].sublayers(include_self=True):
            cost.add(math.prod(part.weight.shape), 0, uses[part])
        trained = (it for it in layers[name].parameters() if not it.stop_gradient)
        cost.parameters = sum(math.prod(it.shape) for it in trained)
    return costs


def count(part: parts.Part, height: int, width: int) -> Cost:
    cost = Cost()
    _walk(part, (height, width), cost)
    return cost


def _walk(part: parts.Part, size: Map, cost: Cost) -> Map:
    """Add the part's cost, and return the size of its output."""
    match part:
        case parts.Conv():
            kernel = part.kernel_size
            padding = parts.same_padding(kernel) if part.padding is None else part.padding
            size = _slide(size, kernel, part.stride, padding)
            filters = part.out_channels * (part.splits if isinstance(part, parts.Como) else 1)
            weights = filters * part.in_channels // part.groups * math.prod(_pair(kernel))
            cost.add(weights, filters * (2 if part.batch_norm else part.bias), math.prod(size))
        case parts.Pool(_, kernel, stride, padding, ceil_mode):
            size = _slide(size, kernel, stride, padding, ceil=ceil_mode)
        case parts.Norm(channels):
            cost.add(0, 2 * channels)
        case parts.SqueezeExcite(channels, hidden):
            cost.add(channels * hidden, hidden)
            cost.add(hidden * channels, channels)
        case parts.Head(channels, class_num):
            cost.add(channels * class_num, class_num)
        case parts.Residual(body, shortcut):
            size = _walk(parts.Branches([body, shortcut]), size, cost)
        case parts.Branches(branches):
            size, *_ = (_walk(branch, size, cost) for branch in branches)
        case Activation() | parts.Dropout():
            pass
        case _:
            for child in part.values() if isinstance(part, Mapping) else part:
                size = _walk(child, size, cost)
    return size


def _pair(size: parts.Size) -> Map:
    return (size, size) if isinstance(size, int) else size


def _slide(
    size: Map, kernel: parts.Size, stride: int, padding: parts.Size, *, ceil: bool = False
) -> Map:
    height, width = (
        (side + 2 * pad - window + ceil * (stride - 1)) // stride + 1
        for side, window, pad in zip(size, _pair(kernel), _pair(padding), strict=True)
    )
    return height, width
