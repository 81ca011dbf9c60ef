"""The networks in plain Paddle: they run on any device, export, and work inside PaddleClas.

Here a blueprint becomes layers, and a model's weights and outputs become numpy arrays.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import paddle
from paddle import nn

from ppcomo.arch import layers
from ppcomo.arch.como import COMO
from ppcomo.blueprints import parts
from ppcomo.blueprints.activations import Activation, ReLU
from ppcomo.utils.errors import UserError
from ppcomo.utils.hooks import forward_hooks, named_layers


def build(part: parts.Part) -> nn.Layer:
    match part:
        case parts.Como():
            return COMO(**vars(part))
        case parts.Conv():
            return layers.ConvNormAct(**vars(part))
        case parts.Norm():
            return layers.NormAct(**vars(part))
        case Activation():
            return nn.ReLU() if type(part) is ReLU else layers.Act(part)
        case parts.Dropout(rate):
            return nn.Dropout(rate)
        case parts.Pool("max" | "avg" as kind, kernel_size, stride, padding, ceil_mode):
            pool = nn.MaxPool2D if kind == "max" else nn.AvgPool2D
            return pool(kernel_size, stride, padding, ceil_mode=ceil_mode)
        case parts.Residual(body, shortcut, activation):
            return layers.Block(build(body), build(shortcut), activation)
        case parts.Branches(branches):
            return layers.Concat([build(branch) for branch in branches])
        case parts.SqueezeExcite():
            return layers.SqueezeExcite(**vars(part))
        case parts.Head():
            return layers.ClassifierHead(**vars(part))
        case Mapping():
            return nn.Sequential(*((name, build(child)) for name, child in part.items()))
        case Iterable() if not isinstance(part, str):
            return nn.Sequential(*map(build, part))
        case _:
            raise UserError(f"a blueprint can't hold {part!r}; see ppcomo.blueprints.parts")


def get_weights(model: nn.Layer) -> dict[str, np.ndarray]:
    return {name: tensor.numpy() for name, tensor in model.state_dict().items()}


def set_weights(model: nn.Layer, weights: dict[str, np.ndarray]) -> None:
    for name, tensor in model.state_dict().items():
        dtype = str(tensor.dtype).rpartition(".")[2]
        tensor.set_value(np.asarray(weights[name], dtype, order="C"))


def como_layers(model: nn.Layer) -> dict[str, tuple[int, int]]:
    """The splits and the groups of each COMO layer, by its name."""
    named = model.named_sublayers(include_self=True)
    return {name: (it.splits, it.groups) for name, it in named if isinstance(it, COMO)}


def trace(model: nn.Layer, images: np.ndarray) -> dict[str, np.ndarray]:
    """Put the model in evaluation mode and run it: each layer's output, in the order made."""
    outputs = {}

    def keep(name: str, layer: Any, inputs: Any, output: Any) -> None:
        if isinstance(output, paddle.Tensor):
            outputs[name] = output.numpy()

    model.eval()
    with forward_hooks(named_layers(model, include_self=True), keep), paddle.no_grad():
        model(paddle.to_tensor(images))
    return outputs
