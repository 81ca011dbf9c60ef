"""Paddle's names and layout of weights, which are ours, to and from PyTorch's."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]
ComoLayers = Mapping[str, tuple[int, int]]
"""The splits and the groups of each COMO layer, by its name."""

_TORCH_LEAVES = {"_mean": "running_mean", "_variance": "running_var"}
_PADDLE_LEAVES = {theirs: ours for ours, theirs in _TORCH_LEAVES.items()}
_IN_UNIT = re.compile(r"(?P<layer>.*\.|)(?:splits\.(?P<split>\d+)\.)(?P<leaf>(?:conv|bn)\.\w+)")


def to_array(tensor: Any) -> np.ndarray:
    """A copy of a PyTorch tensor on the host. Half precision widens: numpy has no bfloat16."""
    if tensor.is_floating_point() and tensor.element_size() == 2:
        tensor = tensor.float()
    return tensor.detach().to("cpu", copy=True).contiguous().numpy()


def to_torch_layout(weights: Arrays, como_layers: ComoLayers) -> Arrays:
    converted = {}
    for key, array in weights.items():
        key, array = _translate(key, array, _TORCH_LEAVES)
        path = key.split(".")
        if (layer := ".".join(path[:-2])) not in como_layers:
            converted[key] = array
            continue
        splits, groups = como_layers[layer]
        by_split = array.reshape(groups, splits, -1)
        for split in range(splits):
            name = ".".join([*path[:-2], "splits", str(split), *path[-2:]])
            converted[name] = by_split[:, split].reshape(-1, *array.shape[1:])
    return converted


def from_torch_layout(state: Arrays, como_layers: ComoLayers) -> Arrays:
    """Splits that don't fit together keep their names, for the check of keys to report."""
    converted: Arrays = {}
    split_keys: dict[str, dict[int, str]] = defaultdict(dict)
    for key, array in state.items():
        if not key.endswith("num_batches_tracked"):
            key, array = _translate(key, array, _PADDLE_LEAVES)
            converted[key] = array
            if match := _IN_UNIT.fullmatch(key):
                split_keys[match["layer"] + match["leaf"]][int(match["split"])] = key
    for key, by_split in split_keys.items():
        splits, groups = como_layers.get(".".join(key.split(".")[:-2]), (0, 1))
        shape, *other_shapes = {converted[name].shape for name in by_split.values()}
        if sorted(by_split) == list(range(splits)) and not other_shapes and shape[0] % groups == 0:
            pieces = [converted.pop(by_split[i]).reshape(groups, -1) for i in range(splits)]
            converted[key] = np.stack(pieces, axis=1).reshape(-1, *shape[1:])
    return converted


def _translate(key: str, array: np.ndarray, leaves: Mapping[str, str]) -> tuple[str, np.ndarray]:
    layer, dot, leaf = key.rpartition(".")
    is_linear = leaf == "weight" and array.ndim == 2
    return layer + dot + leaves.get(leaf, leaf), array.T if is_linear else array
