"""im2col and col2im. The patches have a row for each window, in the order of OIHW weights."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

from ppcomo.onednn.kernels.jit import Program, kernel
from ppcomo.onednn.kernels.tiling import Grid
from ppcomo.onednn.kernels.values import Array, Lanes, Value


class Windows(NamedTuple):
    channels: int
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]

    def grid(self, sizes: Sequence[Value]) -> Grid:
        """`sizes` are the maps' height and width, the batch, and the windows down and across."""
        height, width, batch, down, across = sizes
        tiles = down, across, batch * down * across
        return Grid(height, width, self.channels, *tiles, self.stride, self.padding)


@kernel
def im2col(k: Program, x: Array, patches: Array, *sizes: Value, w: Windows) -> None:
    grid = w.grid(sizes)
    for window in k.share(grid.tiles):
        for at, taps in _patch(k, grid, window, w):
            patches.set_records(at, [x[tap] for tap in taps])


@kernel
def col2im(k: Program, patches: Array, x: Array, *sizes: Value, w: Windows) -> None:
    """Sets each pixel to the sum of its places. Windows overlap, so a thread takes whole images."""
    grid = w.grid(sizes)
    size, windows = grid.height * grid.width * w.channels, grid.down * grid.across
    for image in k.share(sizes[2]):
        for i in k.lanes(size):
            x[image * size + i] = k.constant(0)
        for window in k.range(image * windows, (image + 1) * windows):
            for at, taps in _patch(k, grid, window, w):
                for tap, value in zip(taps, patches.records(at, len(taps)), strict=True):
                    x[tap] += value


def _patch(
    k: Program, grid: Grid, window: Value, w: Windows
) -> Iterator[tuple[Lanes, list[Lanes]]]:
    """A vector of records in the patches, and their taps in the map."""
    place = grid.locate(window, w.kernel)
    for c in k.lanes(w.channels):
        yield window * w.channels + c, [place(i, j, c) for i, j in product(*map(range, w.kernel))]
