"""A PyTorch model's weights and outputs as numpy arrays, in Paddle's names and layout."""

from typing import Any

import numpy as np
import torch
from torch import nn

from ppcomo.torch_arch.layers import COMO
from ppcomo.weights.layout import from_torch_layout, to_array, to_torch_layout


def get_weights(model: nn.Module) -> dict[str, np.ndarray]:
    arrays = {name: to_array(tensor) for name, tensor in model.state_dict().items()}
    return from_torch_layout(arrays, como_layers(model))


def set_weights(model: nn.Module, weights: dict[str, np.ndarray]) -> None:
    state = model.state_dict()
    for name, array in to_torch_layout(weights, como_layers(model)).items():
        state[name].copy_(torch.tensor(array))


def como_layers(model: nn.Module) -> dict[str, tuple[int, int]]:
    """The splits and the groups of each COMO layer, by its name."""
    layers = model.named_modules()
    return {name: (len(it.splits), it.groups) for name, it in layers if isinstance(it, COMO)}


def trace(model: nn.Module, images: np.ndarray) -> dict[str, np.ndarray]:
    """Put the model in evaluation mode and run it: each layer's output, in the order made."""
    outputs = {}

    def keep(name: str, output: Any) -> None:
        if isinstance(output, torch.Tensor):
            outputs[name] = to_array(output)

    hooks = [
        layer.register_forward_hook(lambda _, __, output, name=name: keep(name, output))
        for name, layer in model.named_modules()
    ]
    try:
        with torch.no_grad():
            model.eval()(torch.tensor(images, device=next(model.parameters()).device))
    finally:
        for hook in hooks:
            hook.remove()
    return outputs
