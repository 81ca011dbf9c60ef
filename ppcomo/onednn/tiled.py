"""Convolution by Winograd's method: sizes the work for the kernels in `kernels.tiles`."""

from dataclasses import dataclass
from math import ceil

from ppcomo.onednn import winograd
from ppcomo.onednn.buffer import Buffer
from ppcomo.onednn.convolution import Convolution
from ppcomo.onednn.kernels import tiles
from ppcomo.onednn.kernels.products import per_word, strip_height
from ppcomo.onednn.kernels.squares import Grid
from ppcomo.onednn.kernels.tiles import Tiling
from ppcomo.onednn.library import threads

FEWEST_TILES = 12
"""To a block. Small blocks stay in the nearest caches, but each one reads all the filters."""


@dataclass(frozen=True)
class Tiled(Convolution):
    """For 3 x 3 kernels with a padding of 1, a stride of 1 or 2, and no groups.

    A tile has `tile` outputs a side. Each pass has its own; where it is 0, oneDNN takes the pass.
    """

    forward_tile: int = 0
    input_tile: int = 0
    weight_tile: int = 0

    def pack(self, weight: Buffer) -> Buffer:
        if not self.forward_tile:
            return super().pack(weight)
        return self._transform(weight, self._tiling(self.forward_tile), backward=False)

    def forward(
        self, x: Buffer, packed: Buffer, bias: Buffer | None = None, residual: Buffer | None = None
    ) -> Buffer:
        if not self.forward_tile:
            return super().forward(x, packed, bias, residual)
        y = Buffer.empty(self.output_shape, self.dtype)
        self._convolve(self._tiling(self.forward_tile), x, packed, y, bias, residual)
        return y

    def input_gradient(self, dy: Buffer, weight: Buffer) -> Buffer:
        if not self.input_tile:
            return super().input_gradient(dy, weight)
        tiling = self._tiling(self.input_tile, backward=True)
        dx = Buffer.empty(self.input_shape, self.dtype)
        self._convolve(tiling, dy, self._transform(weight, tiling, backward=True), dx, None, None)
        return dx

    def weight_gradient(self, x: Buffer, dy: Buffer, out: Buffer) -> None:
        if not self.weight_tile:
            return super().weight_gradient(x, dy, out)
        tiling = self._tiling(self.weight_tile)
        # Each block reads and writes the whole gradient, so these blocks are larger.
        count, block, by_panels = self._blocks(tiling, 2, 80 * per_word(self.dtype))
        copies = 1 if by_panels else threads()
        gradients = Buffer.empty((copies, tiling.algorithm.planes, tiling.gradient_pitch))
        scratch = self._scratch(tiling, block, self.dtype)
        tiles.correlate(
            x, dy, gradients, *scratch, count, block, tiling=tiling, by_panels=by_panels
        )
        return tiles.restore_filters(gradients, out, copies, tiling=tiling)

    def _convolve(self, tiling: Tiling, *buffers: Buffer | None) -> None:
        size = FEWEST_TILES * (4 * per_word(self.dtype) if tiling.filters_are_distant else 2)
        count, block, by_panels = self._blocks(tiling, strip_height(tiling.panel), size)
        scratch = self._scratch(tiling, block, "float32")
        constants = {"tiling": tiling, "by_panels": by_panels, "relu": self.epilogue.relu}
        tiles.convolve(*buffers, *scratch, count, block, **constants)

    def _transform(self, weight: Buffer, tiling: Tiling, backward: bool) -> Buffer:
        shape = tiling.panels, tiling.algorithm.planes, tiling.filter_pitch
        filters = Buffer.empty(shape, self.dtype)
        tiles.transform_filters(weight, filters, tiling=tiling, backward=backward)
        return filters

    def _tiling(self, tile: int, backward: bool = False) -> Tiling:
        make = winograd.backward if backward else winograd.forward
        algorithm = make(tile, self.stride[0])
        source, target = (self.input_shape, self.output_shape)[:: -1 if backward else 1]
        side = len(algorithm.result)
        down, across = ceil(target[1] / side), ceil(target[2] / side)
        return Tiling(
            algorithm,
            Grid(source[1], source[2], source[3], down, across, algorithm.step, algorithm.padding),
            Grid(target[1], target[2], target[3], down, across, side),
        )

    def _blocks(self, tiling: Tiling, multiple: int, size: int) -> tuple[int, int, bool]:
        """How many tiles there are, how many make a block, and whether threads share panels.

        Blocks are equal, a `multiple` of tiles each, and about `size` at most.
        """
        count = self.input_shape[0] * tiling.target.down * tiling.target.across
        # Sharing panels has every thread transform every input, which many channels repay.
        channels_each = tiling.target.channels // threads()
        by_panels = channels_each >= 256 or (channels_each >= 64 and count < threads() * size)
        sharers = 1 if by_panels else threads()
        blocks = sharers * ceil(count / sharers / size)
        block = multiple * ceil(count / blocks / multiple)
        return count, block, by_panels or ceil(count / block) < sharers

    def _scratch(self, tiling: Tiling, block: int, target_dtype: str) -> tuple[Buffer, Buffer]:
        return (
            Buffer.empty((threads(), block, tiling.source_pitch), self.dtype),
            Buffer.empty((threads(), block, tiling.target_pitch), target_dtype),
        )
