"""PaddleClas's engine on the tuned kernels."""

import logging
import os
import sys
from types import ModuleType
from typing import Any

import joblib
from paddle import nn

from ppcomo import onednn, process
from ppcomo.onednn.acceleration import accelerate, use_threads
from ppcomo.plugin.transforms import speed_up

log = logging.getLogger(__name__)


def accelerated(model: nn.Layer, settings: Any, arch: ModuleType) -> nn.Layer:
    """For the engine whose config has that `Global` section, and whose networks are in `arch`."""
    if (twin := accelerate(model)) is model:
        return model
    use_threads(_thread_count())
    package = arch.__name__.rpartition(".")[0]
    if operators := sys.modules.get(f"{package}.data.preprocess.ops.operators"):
        speed_up(operators)
    log.info("The network runs on the tuned CPU kernels (%s)", onednn.describe())
    if settings.get("to_static"):
        log.info("Global.to_static is ignored, since a static graph would bypass them")
        settings["to_static"] = False
    return twin


def _thread_count() -> int:
    """Paddle's launcher gives its processes one thread each, unless the user has asked for more."""
    threads, processes = process.thread_count(), int(os.getenv("PADDLE_LOCAL_SIZE", "0"))
    if processes and threads == 1:
        return max(1, joblib.cpu_count(only_physical_cores=True) // processes)
    return threads
