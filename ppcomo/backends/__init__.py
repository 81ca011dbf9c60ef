"""One small class for each framework. Only the one that a config picks is imported."""

from ppcomo.backends.base import Backend
from ppcomo.config import Config
from ppcomo.frameworks import require
from ppcomo.process import thread_count

__all__ = ["Backend", "backend_class", "create_backend"]


def backend_class(name: str) -> type[Backend]:
    require(name)
    thread_count()  # Before Paddle's import changes the answer.
    if name == "torch":
        from ppcomo.backends.torch_backend import TorchBackend

        return TorchBackend
    from ppcomo.backends.paddle_backend import PaddleBackend

    return PaddleBackend


def create_backend(config: Config) -> Backend:
    """The config's network, newly initialised from its seed, on its device."""
    return backend_class(config.Global.backend)(config)
