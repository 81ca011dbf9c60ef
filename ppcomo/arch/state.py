"""A Paddle model's weights as numpy arrays."""

import numpy as np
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
