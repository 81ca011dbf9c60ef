"""The PyTorch twins, built from the same blueprints as `arch`."""

from ppcomo.torch_arch.builder import build
from ppcomo.torch_arch.state import como_layers, get_weights, set_weights, trace

__all__ = ["build", "como_layers", "get_weights", "set_weights", "trace"]
