"""Sums and products of whole arrays and of maps with one vector an image; a checksum."""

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


@kernel
def add_to(k: Program, total: Array, term: Array, size: Value) -> None:
    for i in k.share_lanes(size):
        total[i] += term[i]


@kernel
def multiply(k: Program, a: Array, b: Array, product: Array, size: Value) -> None:
    for i in k.share_lanes(size):
        product[i] = a[i] * b[i]


@kernel
def sum_pixels(
    k: Program,
    x: Array,
    weights: Array | None,
    sums: Array,
    batch: Value,
    pixels: Value,
    channels: Value,
) -> None:
    """sums[image, channel] = the sum over the pixels of x * weights."""
    for image in k.share(batch):
        for c in k.lanes(channels):
            total = k.variable()
            for pixel in k.range(image * pixels, (image + 1) * pixels):
                at = pixel * channels + c
                total.value += x[at] * weights[at] if weights else x[at]
            sums[image * channels + c] = total.value


@kernel
def spread(
    k: Program,
    vectors: Array,
    x: Array | None,
    y: Array,
    batch: Value,
    pixels: Value,
    channels: Value,
) -> None:
    """y[image, pixel, channel] = vectors[image, channel] * x[image, pixel, channel]."""
    for pixel in k.share(batch * pixels):
        image = pixel // pixels
        for c in k.lanes(channels):
            at, vector = pixel * channels + c, vectors[image * channels + c]
            y[at] = vector * x[at] if x else vector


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
