"""The PyTorch twins, built from the same blueprints as `arch`.

Their weights and outputs come as numpy arrays, in Paddle's names and layout.
"""

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from ppcomo.blueprints import parts
from ppcomo.blueprints.activations import Activation, ReLU
from ppcomo.torch_arch import layers
from ppcomo.utils.errors import UserError
from ppcomo.utils.hooks import forward_hooks, named_layers
from ppcomo.weights.layout import from_torch_layout, to_array, to_torch_layout


def build(part: parts.Part) -> nn.Module:
    match part:
        case parts.Como():
            return layers.COMO(part)
        case parts.Conv():
            return layers.ConvNormAct(part)
        case parts.Norm():
            return layers.NormAct(**vars(part))
        case Activation():
            return nn.ReLU() if type(part) is ReLU else layers.Act(part)
        case parts.Dropout(rate):
            return nn.Dropout(rate)
        case parts.Pool("max" | "avg" as kind, kernel_size, stride, padding, ceil_mode):
            if kind == "max":
                return nn.MaxPool2d(kernel_size, stride, padding, ceil_mode=ceil_mode)
            return nn.AvgPool2d(kernel_size, stride, padding, ceil_mode, count_include_pad=False)
        case parts.Residual(body, shortcut, activation):
            return layers.Block(build(body), build(shortcut), activation)
        case parts.Branches(branches):
            return layers.Concat([build(branch) for branch in branches])
        case parts.SqueezeExcite():
            return layers.SqueezeExcite(**vars(part))
        case parts.Head():
            return layers.ClassifierHead(**vars(part))
        case Mapping():
            return nn.Sequential(OrderedDict((name, build(child)) for name, child in part.items()))
        case Iterable() if not isinstance(part, str):
            return nn.Sequential(*map(build, part))
        case _:
            raise UserError(f"a blueprint can't hold {part!r}; see ppcomo.blueprints.parts")


def get_weights(model: nn.Module) -> dict[str, np.ndarray]:
    arrays = {name: to_array(tensor) for name, tensor in model.state_dict().items()}
    return from_torch_layout(arrays, como_layers(model))


def set_weights(model: nn.Module, weights: dict[str, np.ndarray]) -> None:
    state = model.state_dict()
    for name, array in to_torch_layout(weights, como_layers(model)).items():
        state[name].copy_(torch.tensor(array))


def como_layers(model: nn.Module) -> dict[str, tuple[int, int]]:
    """The splits and the groups of each COMO layer, by its name."""
    named = model.named_modules()
    return {name: (len(it.splits), it.groups) for name, it in named if isinstance(it, layers.COMO)}


def trace(model: nn.Module, images: np.ndarray) -> dict[str, np.ndarray]:
    """Put the model in evaluation mode and run it: each layer's output, in the order made."""
    outputs = {}

    def keep(name: str, layer: Any, inputs: Any, output: Any) -> None:
        if isinstance(output, torch.Tensor):
            outputs[name] = to_array(output)

    with forward_hooks(named_layers(model, include_self=True), keep), torch.no_grad():
        model.eval()(torch.tensor(images, device=next(model.parameters()).device))
    return outputs
