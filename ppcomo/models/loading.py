"""Weights into and out of a model of either framework. Loading is strict."""

import logging
from pathlib import Path
from typing import Any

import numpy as np

from ppcomo.models.frameworks import framework_of
from ppcomo.utils.errors import UserError
from ppcomo.weights.foreign import under_our_names
from ppcomo.weights.formats import WeightsFile, read_weights, write_weights
from ppcomo.weights.layout import Arrays, from_torch_layout
from ppcomo.weights.record import Record, network_of
from ppcomo.weights.splitting import expanded_weights

log = logging.getLogger(__name__)
_FUNCTIONS = {"activation": "ReLU", "combine": "Max"}
"""The options that have no weights of their own, at the values of a record that lacks them."""


def load_weights(model: Any, path: str | Path) -> None:
    """Load a .pdparams, .pt, .pth or .safetensors file; the suffix may be left out.

    Weights of another network raise UserError and leave the model as it was.
    """
    load_file(model, read_weights(path))


def save_weights(model: Any, path: str | Path) -> None:
    """Write the model's weights in the format that the suffix names."""
    framework = framework_of(model)
    weights, record = framework.get_weights(model), Record(network=network_of(model))
    write_weights(Path(path).expanduser(), weights, framework.como_layers(model), record)


def load_file(model: Any, file: WeightsFile, *, fine_tuning: bool = False) -> None:
    framework_of(model).set_weights(model, fit_weights(model, file, fine_tuning=fine_tuning))


def fit_weights(model: Any, file: WeightsFile, *, fine_tuning: bool = False) -> Arrays:
    """The file's weights in our names and layout, checked against the model.

    `fine_tuning` is for weights to start training from. They may be for another number of
    classes, and a plain network's are expanded into its COMO variant.
    """
    framework = framework_of(model)
    own, como_layers = framework.get_weights(model), framework.como_layers(model)
    saved, built = file.record.network or {}, network_of(model) or {}
    saved = saved and _FUNCTIONS | saved
    swapped = {
        k: built[k]
        for k, it in _FUNCTIONS.items()
        if built.get(k, it) != saved.get(k, it) and k in built
    }
    if fine_tuning and saved:
        saved |= swapped
    weights = under_our_names(file, own)
    if file.torch_layout:
        weights = from_torch_layout(weights, como_layers)
    expanded = None
    if fine_tuning and (not saved or f"{saved.get('name')}_COMO" == built.get("name")):
        expanded = expanded_weights(weights, own, como_layers)
    if expanded:
        weights, saved = expanded, saved | {"name": built.get("name")}
    head = _head_for_other_classes(weights, own) if fine_tuning else {}
    weights = weights | head
    name = built.get("name", "the model")
    problems = _network_differences(saved, built)
    if not problems and "stem" in built:
        problems = _stem_difference(weights, own)
    if problems := problems + _key_differences(weights, own):
        raise UserError("\n  ".join([f"{file.path} does not fit {name}:", *problems]))
    if key := first_not_finite(weights):
        raise UserError(f"{file.path} is unusable: {key} holds NaN or infinity")
    if expanded:
        kept = "" if swapped else ", keeping its function"
        layers = ", ".join(como_layers)
        log.info(
            "Expanded the plain network in %s into %s%s: COMO at %s", file.path, name, kept, layers
        )
    for key in swapped if fine_tuning and (saved or expanded) else ():
        log.warning("%s was trained with another Arch.%s, so it is only a start", file.path, key)
    if head:
        log.info("%s is for another number of classes: the body loads, the head is new", file.path)
    return weights


def first_not_finite(weights: Arrays) -> str | None:
    return next((key for key, array in weights.items() if not np.isfinite(array).all()), None)


def _head_for_other_classes(weights: Arrays, own: Arrays) -> Arrays:
    """The model's last linear layer, if the file's differs from it only in its outputs."""
    linear = [key for key, array in own.items() if array.ndim == 2 and key.endswith("weight")]
    if not linear or (given := weights.get(key := linear[-1])) is None:
        return {}
    if given.shape == own[key].shape or given.shape[:-1] != own[key].shape[:-1]:
        return {}
    return {name: own[name] for name in (key, key.removesuffix("weight") + "bias") if name in own}


def _network_differences(saved: dict[str, Any], built: dict[str, Any]) -> list[str]:
    return [
        f"it was made with Arch.{key} = {saved[key]}, not {value}"
        for key, value in built.items()
        if saved.get(key, value) != value
    ]


def _stem_difference(weights: Arrays, own: Arrays) -> list[str]:
    """For a file that doesn't record its network."""
    kernels = [it.get("stem.0.conv.weight", np.empty(0)).shape[2:] for it in (weights, own)]
    if not all(kernels) or kernels[0] == kernels[1]:
        return []
    return [
        f"it has the other stem; set Arch.stem={'large' if kernels[0] > kernels[1] else 'small'}"
    ]


def _key_differences(weights: Arrays, own: Arrays) -> list[str]:
    misshapen = [
        f"{key} is {list(weights[key].shape)}, not {list(array.shape)}"
        for key, array in own.items()
        if key in weights and weights[key].shape != array.shape
    ]
    kinds = {
        "other shapes": misshapen,
        "missing": [key for key in own if key not in weights],
        "not in the model": [key for key in weights if key not in own],
    }
    return [
        f"{kind}: {'; '.join(keys[:3])}" + (f"; and {len(keys) - 3} more" if keys[3:] else "")
        for kind, keys in kinds.items()
        if keys
    ]
