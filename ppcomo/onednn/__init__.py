"""Fast CPU kernels for the layers of `ppcomo.arch`, over the same parameters.

docs/cpu-kernels.md has the map of this package.
"""

from ppcomo.onednn.library import describe, set_threads, supports_bf16, unavailable_reason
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
