"""Maps to and from patches: a row for each window, in the order of a filter's OIHW weights."""

from collections.abc import Iterator
from itertools import product

from ppcomo.onednn.kernels.jit import Program, kernel
from ppcomo.onednn.kernels.pooling import Axis
from ppcomo.onednn.kernels.values import Array, Lanes, Value


def _windows(
    k: Program, line: Value, down: Axis, across: Axis, channels: int
) -> Iterator[tuple[Lanes, list[Lanes]]]:
    """Along a line of windows: a vector of records in the patches, and their taps in the map."""
    image, row = line // down.windows, line % down.windows
    for column in k.range(0, across.windows):
        for c in k.lanes(channels):
            taps = [
                (((image * down.size + i) * across.size + j) * channels + c).only_if(i_in & j_in)
                for (i, i_in), (j, j_in) in product(down.pixels_of(row), across.pixels_of(column))
            ]
            yield (line * across.windows + column) * channels + c, taps


@kernel
def unfold(
    k: Program, x: Array, patches: Array, batch: Value, *, down: Axis, across: Axis, channels: int
) -> None:
    for line in k.share(batch * down.windows):
        for at, taps in _windows(k, line, down, across, channels):
            patches.set_records(at, [x[tap] for tap in taps])


@kernel
def fold(
    k: Program, patches: Array, x: Array, batch: Value, *, down: Axis, across: Axis, channels: int
) -> None:
    """Sets each pixel to the sum of its places. Windows overlap, so a thread takes whole images."""
    size = down.size * across.size * channels
    for image in k.share(batch):
        for i in k.lanes(size):
            x[image * size + i] = k.constant(0)
        for line in k.range(image * down.windows, (image + 1) * down.windows):
            for at, taps in _windows(k, line, down, across, channels):
                for tap, value in zip(taps, patches.records(at, len(taps)), strict=True):
                    x[tap] += value
