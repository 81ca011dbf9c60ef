"""The networks in plain Paddle: they run on any device, export, and work inside PaddleClas."""

from ppcomo.arch.builder import build
from ppcomo.arch.state import como_layers, get_weights, set_weights, trace

__all__ = ["build", "como_layers", "get_weights", "set_weights", "trace"]
