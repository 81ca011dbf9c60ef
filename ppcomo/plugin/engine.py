"""PaddleClas's engine on the tuned kernels."""

import importlib
import logging
from types import ModuleType
from typing import Any

from paddle import nn

import ppcomo
from ppcomo.plugin.transforms import speed_up

log = logging.getLogger(__name__)


def accelerated(model: nn.Layer, settings: Any, arch: ModuleType) -> nn.Layer:
    """For the engine whose config has that `Global` section."""
    twin = ppcomo.accelerate(model)
    if twin is not model:
        log.info("The network runs on the tuned CPU kernels; --no-accelerate turns them off")
        speed_up(importlib.import_module("..data.preprocess.ops.operators", arch.__name__))
        if settings.get("to_static"):
            log.info("Global.to_static is left out, since a static graph would bypass them")
            settings["to_static"] = False
    return twin
