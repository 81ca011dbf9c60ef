"""A copy of a whole array, and its checksum."""

import numpy as np

from ppcomo.onednn.buffer import Buffer
from ppcomo.onednn.kernels.jit import Program, kernel
from ppcomo.onednn.kernels.values import LANES, Array, Value
from ppcomo.onednn.library import threads

_READ_AHEAD = 1024
"""Numbers. Each step waits for the last, so the processor alone reads too little ahead."""


@kernel
def copy(k: Program, source: Array, target: Array, size: Value) -> None:
    for i in k.share_lanes(size):
        target[i] = source[i]


def checksum(array: Buffer) -> bytes:
    """Depends on every bit of a float32 array, on their order, and on the number of threads."""
    hashes = np.zeros((threads(), LANES), np.float32)
    _hash(array, Buffer.of_array(hashes), array.size)
    return hashes.tobytes()


@kernel
def _hash(k: Program, x: Array, hashes: Array, size: Value) -> None:
    state = k.variable()
    state.value = k.constant(1)  # From 0, leading zeros would leave no trace.
    for i in k.share_lanes(size):
        x.prefetch(i.start + _READ_AHEAD)
        state.value = state.value.hashed_with(x[i])
    for lane in k.lanes(LANES):
        hashes[k.thread * LANES + lane] = state.value
