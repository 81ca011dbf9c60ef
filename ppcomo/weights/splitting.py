"""A trained convolution as the splits of a COMO layer that computes the same function.

Every split gets the same filters, but equal splits would share each gradient and stay equal for
ever. So in each channel one split keeps the trained bias and the others start just below it. The
maximum is then exactly the trained output. The first update moves only the leader, and wherever
its response falls another split takes over. The splits take turns to lead.
"""

import numpy as np

from ppcomo.weights.folding import NORM_KEYS, folded
from ppcomo.weights.layout import Arrays, ComoLayers

GAP = 1e-3
"""From one split's bias down to the next one's, as a share of the layer's scale."""


def split_unit(unit: Arrays, splits: int, groups: int, kernel: tuple[int, ...]) -> Arrays:
    """A COMO layer's weights, from `conv.weight` and a `conv.bias`, a batch norm or both.

    The filters grow to `kernel` with a border of zeros.
    """
    filters = unit["conv.weight"]
    borders = [((new - old) // 2,) * 2 for new, old in zip(kernel, filters.shape[2:], strict=True)]
    grown = unit | {"conv.weight": np.pad(filters, [(0, 0), (0, 0), *borders])}
    copies = {key: np.stack([array] * splits) for key, array in grown.items()}

    gains = unit.get("bn.weight", np.linalg.norm(filters.reshape(len(filters), -1), axis=1))
    ranks = (np.arange(splits)[:, None] + np.arange(len(filters))) % splits
    gap = GAP * (np.abs(gains).mean() or 1)
    copies["bn.bias" if "bn.bias" in unit else "conv.bias"] -= gap * ranks

    def within_groups(array: np.ndarray) -> np.ndarray:
        return array.reshape(splits, groups, -1).swapaxes(0, 1).reshape(-1, *array.shape[2:])

    return {key: within_groups(array) for key, array in copies.items()}


def expanded_weights(weights: Arrays, own: Arrays, como_layers: ComoLayers) -> Arrays | None:
    """A plain network's `weights` in the shapes of its COMO variant's `own`.

    None unless they have one plain convolution for each COMO layer.
    """
    if not como_layers:
        return None
    expanded = dict(weights)
    for name, (splits, groups) in como_layers.items():
        unit, wanted = _unit(weights, name), _unit(own, name)
        if not _can_grow(unit, wanted["conv.weight"].shape, splits):
            return None
        for key in unit:
            del expanded[f"{name}.{key}"]
        if wanted.keys() == {"conv.weight", "conv.bias"} and "bn.bias" in unit:
            unit = folded(unit)
        if unit.keys() != wanted.keys() or len(unit) == 1:
            return None
        wide = split_unit(unit, splits, groups, wanted["conv.weight"].shape[2:])
        expanded |= {f"{name}.{key}": array for key, array in wide.items()}
    return expanded


def _unit(weights: Arrays, name: str) -> Arrays:
    keys = ("conv.weight", "conv.bias", *NORM_KEYS)
    return {key: weights[f"{name}.{key}"] for key in keys if f"{name}.{key}" in weights}


def _can_grow(unit: Arrays, shape: tuple[int, ...], splits: int) -> bool:
    channels, inputs = shape[0] // splits, shape[1]
    filters = unit.get("conv.weight", np.empty(0))
    return (
        filters.ndim == 4
        and filters.shape[:2] == (channels, inputs)
        and all(
            new >= old and (new - old) % 2 == 0
            for new, old in zip(shape[2:], filters.shape[2:], strict=True)
        )
        and all(array.shape == (channels,) for array in unit.values() if array is not filters)
        and sum(key in unit for key in NORM_KEYS) in (0, len(NORM_KEYS))
    )
