"""Max and average pooling of NHWC maps. Padding never wins and is never counted."""

import math
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from ppcomo.onednn.kernels.jit import Program, kernel
from ppcomo.onednn.kernels.values import Array, Value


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


def _pixels(k: Program, batch: Value, height: int, width: int) -> Iterator[tuple[Value, ...]]:
    """This thread's pixels: the flat index, the image, the row and the column."""
    for line in k.share(batch * height):
        image, row = line // height, line % height
        for column in k.range(0, width):
            yield line * width + column, image, row, column


@kernel
def forward(
    k: Program,
    x: Array,
    y: Array,
    winners: Array | None,
    batch: Value,
    *,
    average: bool,
    down: Axis,
    across: Axis,
    channels: int,
) -> None:
    """`winners` notes where in its window each maximum lay: the first, if there are several."""
    for index, image, row, column in _pixels(k, batch, down.windows, across.windows):
        taps = list(product(down.pixels_of(row), across.pixels_of(column)))
        for c in k.lanes(channels):
            result, winner = k.constant(0 if average else -math.inf), k.constant(0)
            for tap, ((i, i_inside), (j, j_inside)) in enumerate(taps):
                at = ((image * down.size + i) * across.size + j) * channels + c
                value = x[at.only_if(i_inside & j_inside)]
                if average:
                    result += value
                else:
                    value = value.where(i_inside & j_inside, -math.inf)
                    wins = value.beats(result)
                    result, winner = value.where(wins, result), k.constant(tap).where(wins, winner)
            if average:
                result /= down.covered(row) * across.covered(column)
            y[index * channels + c] = result
            if winners:
                winners[index * channels + c] = winner


@kernel
def backward(
    k: Program,
    dy: Array,
    dx: Array,
    winners: Array | None,
    batch: Value,
    *,
    down: Axis,
    across: Axis,
    channels: int,
) -> None:
    """The gradient of max pooling, or of average pooling if there are no `winners`."""
    for index, image, row, column in _pixels(k, batch, down.size, across.size):
        windows = list(product(down.windows_of(row), across.windows_of(column)))
        for c in k.lanes(channels):
            total = k.constant(0)
            for (i, i_tap, i_holds), (j, j_tap, j_holds) in windows:
                holds = i_holds & j_holds
                at = (((image * down.windows + i) * across.windows + j) * channels + c).only_if(
                    holds
                )
                if winners:
                    total += dy[at].where(winners[at].equals(i_tap * across.kernel + j_tap))
                else:
                    total += dy[at] / (down.covered(i) * across.covered(j)).where(holds, 1)
            dx[index * channels + c] = total
