"""Fast CPU kernels for any Paddle network, over the same parameters.

docs/cpu-kernels.md has the map of this package.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ppcomo.onednn.library import describe, set_threads, supports_bf16, unavailable_reason

if TYPE_CHECKING:
    from ppcomo.onednn.network import TunedNetwork
    from ppcomo.onednn.sgd import MomentumSGD

__all__ = [
    "MomentumSGD",
    "TunedNetwork",
    "describe",
    "set_threads",
    "supports_bf16",
    "unavailable_reason",
]

# These load on first use, because llvmlite is installed only where the kernels can run.
_HOMES = {"MomentumSGD": "sgd", "TunedNetwork": "network"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
