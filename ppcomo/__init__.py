"""COMO (COnvolutional MaxOut) for PaddlePaddle. Importing this loads neither framework."""

import importlib
from typing import TYPE_CHECKING, Any

from ppcomo.utils.version import __version__

if TYPE_CHECKING:
    from ppcomo.arch.como import COMO
    from ppcomo.deploy.predictor import Predictor
    from ppcomo.graph.expansion import expand
    from ppcomo.models import build_model, list_models, load_weights, register_model, save_weights
    from ppcomo.onednn.acceleration import accelerate
    from ppcomo.utils.errors import UserError

__all__ = [
    "COMO",
    "Predictor",
    "UserError",
    "__version__",
    "accelerate",
    "build_model",
    "expand",
    "list_models",
    "load_weights",
    "register_model",
    "save_weights",
]

_HOMES = {
    "COMO": "arch.como",
    "Predictor": "deploy.predictor",
    "UserError": "utils.errors",
    "accelerate": "onednn.acceleration",
    "build_model": "models",
    "expand": "graph.expansion",
    "list_models": "models",
    "load_weights": "models",
    "register_model": "models",
    "save_weights": "models",
}


def __getattr__(name: str) -> Any:
    if name == "plugin":
        return importlib.import_module("ppcomo.plugin")
    if name not in _HOMES:
        raise AttributeError(f"module 'ppcomo' has no attribute {name!r}")
    return getattr(importlib.import_module(f"ppcomo.{_HOMES[name]}"), name)
