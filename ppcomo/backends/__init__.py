"""One small class for each framework. Only the one that a config picks is imported."""

import logging
import os
from functools import cache

from ppcomo.backends.base import Backend
from ppcomo.config import Config
from ppcomo.utils.distributed import SINGLE_PROCESS, ProcessGroup
from ppcomo.utils.errors import UserError
from ppcomo.utils.frameworks import require

__all__ = ["Backend", "backend_class", "create_backend", "init_process_group"]
_LAUNCHERS = {
    "paddle": ("paddle.distributed.launch", "PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM"),
    "torch": ("torchrun", "RANK", "WORLD_SIZE"),
}


def backend_class(name: str) -> type[Backend]:
    require(name)
    if name == "torch":
        from ppcomo.backends.torch_backend import TorchBackend

        return TorchBackend
    from ppcomo.backends.paddle_backend import PaddleBackend

    return PaddleBackend


def create_backend(config: Config) -> Backend:
    """The config's network, newly initialised from its seed, on its device."""
    return backend_class(config.Global.backend)(config)


@cache
def init_process_group(backend: str, device: str) -> ProcessGroup:
    launched = {
        name: (int(os.environ[rank]), int(os.environ[size]))
        for name, (_, rank, size) in _LAUNCHERS.items()
        if rank in os.environ and int(os.environ.get(size, "1")) > 1
    }
    if not launched:
        return SINGLE_PROCESS
    if backend not in launched:
        raise UserError(f"start the {backend} backend's processes with {_LAUNCHERS[backend][0]}")
    group = ProcessGroup(*launched[backend], backend_class(backend).connect(device))
    if not group.is_main:
        logging.getLogger("ppcomo").setLevel(logging.ERROR)
    return group
