"""One small class for each framework. Only the one that a config picks is imported."""

from ppcomo.backends.base import Backend
from ppcomo.config import Config
from ppcomo.frameworks import require
from ppcomo.process import thread_count

__all__ = ["Backend", "create_backend"]


def create_backend(config: Config) -> Backend:
    """The config's network, newly initialised from its seed, on its device."""
    require(config.Global.backend)
    threads = thread_count()
    if config.Global.backend == "torch":
        from ppcomo.backends.torch_backend import TorchBackend

        return TorchBackend(config, threads)
    from ppcomo.backends.paddle_backend import PaddleBackend

    return PaddleBackend(config, threads)
