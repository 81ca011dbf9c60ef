"""A Paddle model's weights and outputs as numpy arrays."""

from typing import Any

import numpy as np
import paddle
from paddle import nn

from ppcomo.arch.como import COMO


def get_weights(model: nn.Layer) -> dict[str, np.ndarray]:
    return {name: tensor.numpy() for name, tensor in model.state_dict().items()}


def set_weights(model: nn.Layer, weights: dict[str, np.ndarray]) -> None:
    for name, tensor in model.state_dict().items():
        dtype = str(tensor.dtype).rpartition(".")[2]
        tensor.set_value(np.asarray(weights[name], dtype, order="C"))


def como_layers(model: nn.Layer) -> dict[str, tuple[int, int]]:
    """The splits and the groups of each COMO layer, by its name."""
    layers = model.named_sublayers(include_self=True)
    return {name: (it.splits, it.groups) for name, it in layers if isinstance(it, COMO)}


def trace(model: nn.Layer, images: np.ndarray) -> dict[str, np.ndarray]:
    """Put the model in evaluation mode and run it: each layer's output, in the order made."""
    outputs = {}

    def keep(name: str, output: Any) -> None:
        if isinstance(output, paddle.Tensor):
            outputs[name] = output.numpy()

    hooks = [
        layer.register_forward_post_hook(lambda _, __, output, name=name: keep(name, output))
        for name, layer in model.named_sublayers(include_self=True)
    ]
    try:
        model.eval()
        with paddle.no_grad():
            model(paddle.to_tensor(images))
    finally:
        for hook in hooks:
            hook.remove()
    return outputs
