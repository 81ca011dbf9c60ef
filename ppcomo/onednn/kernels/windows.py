"""Kernels that slide a window over NHWC maps: pooling, im2col and col2im.

In pooling, padding never wins and is never counted. im2col gives a row for each window, in the
order of a filter's OIHW weights.
"""

import math
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from ppcomo.onednn.kernels.jit import Program, kernel
from ppcomo.onednn.kernels.values import Array, Lanes, Value


class Axis(NamedTuple):
    """The windows along the height or the width of a map."""

    size: int
    kernel: int
    stride: int
    padding: int
    ceil_mode: bool = False

    @property
    def windows(self) -> int:
        reach = self.size + 2 * self.padding - self.kernel
        return (reach + self.ceil_mode * (self.stride - 1)) // self.stride + 1

    def pixels_of(self, window: Value) -> list[tuple[Value, Value]]:
        """Each pixel of a window, and whether it lies inside the map."""
        pixels = [window * self.stride + (tap - self.padding) for tap in range(self.kernel)]
        return [(pixel, pixel.within(self.size)) for pixel in pixels]

    def windows_of(self, pixel: Value) -> list[tuple[Value, Value, Value]]:
        """Each window that may hold a pixel, the pixel's place in it, and whether it does."""
        found = []
        for back in range(math.ceil(self.kernel / self.stride)):
            window = (pixel + self.padding) // self.stride - back
            tap = pixel + self.padding - window * self.stride
            found.append((window, tap, window.within(self.windows) & (tap < self.kernel)))
        return found

    def covered(self, window: Value) -> Value:
        """How many pixels of a window lie inside the map."""
        start = window * self.stride - self.padding
        stop = start + self.kernel
        return stop.where(stop < self.size, self.size) - start.where(start > 0)


class Windows(NamedTuple):
    down: Axis
    across: Axis
    channels: int


def _pixels(k: Program, batch: Value, height: int, width: int) -> Iterator[tuple[Value, ...]]:
    """This thread's pixels: the flat index, the image, the row and the column."""
    for line in k.share(batch * height):
        image, row = line // height, line % height
        for column in k.range(0, width):
            yield line * width + column, image, row, column


@kernel
def pool(
    k: Program, x: Array, y: Array, winners: Array | None, batch: Value, *, w: Windows, mean: bool
) -> None:
    """`winners` notes where in its window each maximum lay: the first, if there are several."""
    down, across, channels = w
    for index, image, row, column in _pixels(k, batch, down.windows, across.windows):
        taps = list(product(down.pixels_of(row), across.pixels_of(column)))
        for c in k.lanes(channels):
            result, winner = k.constant(0 if mean else -math.inf), k.constant(0)
            for tap, ((i, i_inside), (j, j_inside)) in enumerate(taps):
                at = ((image * down.size + i) * across.size + j) * channels + c
                value = x[at.only_if(i_inside & j_inside)]
                if mean:
                    result += value
                else:
                    value = value.where(i_inside & j_inside, -math.inf)
                    wins = value.beats(result)
                    result, winner = value.where(wins, result), k.constant(tap).where(wins, winner)
            if mean:
                result /= down.covered(row) * across.covered(column)
            y[index * channels + c] = result
            if winners:
                winners[index * channels + c] = winner


@kernel
def pool_gradient(
    k: Program, dy: Array, dx: Array, winners: Array | None, batch: Value, *, w: Windows
) -> None:
    """The gradient of max pooling, or of average pooling if there are no `winners`."""
    down, across, channels = w
    for index, image, row, column in _pixels(k, batch, down.size, across.size):
        windows = list(product(down.windows_of(row), across.windows_of(column)))
        for c in k.lanes(channels):
            total = k.constant(0)
            for (i, i_tap, i_holds), (j, j_tap, j_holds) in windows:
                holds = i_holds & j_holds
                at = ((image * down.windows + i) * across.windows + j) * channels + c
                at = at.only_if(holds)
                if winners:
                    total += dy[at].where(winners[at].equals(i_tap * across.kernel + j_tap))
                else:
                    total += dy[at] / (down.covered(i) * across.covered(j)).where(holds, 1)
            dx[index * channels + c] = total


def _patches(k: Program, line: Value, w: Windows) -> Iterator[tuple[Lanes, list[Lanes]]]:
    """Along a line of windows: a vector of records in the patches, and their taps in the map."""
    down, across, channels = w
    image, row = line // down.windows, line % down.windows
    for column in k.range(0, across.windows):
        for c in k.lanes(channels):
            taps = [
                (((image * down.size + i) * across.size + j) * channels + c).only_if(i_in & j_in)
                for (i, i_in), (j, j_in) in product(down.pixels_of(row), across.pixels_of(column))
            ]
            yield (line * across.windows + column) * channels + c, taps


@kernel
def im2col(k: Program, x: Array, patches: Array, batch: Value, *, w: Windows) -> None:
    for line in k.share(batch * w.down.windows):
        for at, taps in _patches(k, line, w):
            patches.set_records(at, [x[tap] for tap in taps])


@kernel
def col2im(k: Program, patches: Array, x: Array, batch: Value, *, w: Windows) -> None:
    """Sets each pixel to the sum of its places. Windows overlap, so a thread takes whole images."""
    size = w.down.size * w.across.size * w.channels
    for image in k.share(batch):
        for i in k.lanes(size):
            x[image * size + i] = k.constant(0)
        for line in k.range(image * w.down.windows, (image + 1) * w.down.windows):
            for at, taps in _patches(k, line, w):
                for tap, value in zip(taps, patches.records(at, len(taps)), strict=True):
                    x[tap] += value
