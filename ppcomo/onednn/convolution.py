"""Convolution and its two gradients by three methods: direct, im2col and Winograd's."""

from dataclasses import astuple, dataclass, replace
from functools import lru_cache
from math import ceil, prod
from operator import add

import numpy as np

from ppcomo.onednn import library
from ppcomo.onednn.buffer import Buffer
from ppcomo.onednn.kernels import elementwise, toom_cook, windows, winograd
from ppcomo.onednn.kernels.gemm import per_word, strip_height
from ppcomo.onednn.kernels.values import LANES
from ppcomo.onednn.kernels.winograd import Grid, Tiling
from ppcomo.onednn.library import Arg, MemoryDesc, Primitive, dims, engine, matmul, reorder, threads

_DIRECT, _CHANNEL_BLOCK = 1, 16

FEWEST_TILES = 12
"""To a block. Small blocks stay in the nearest caches, but each one reads all the filters."""

FILTER_COST = 24
"""Transforming the filters takes about as long as multiplying this many tiles by them."""

FEWEST_CHANNELS = {
    ("float32", 1): (16, 16, 16),
    ("float32", 2): (64, 32, 32),
    ("bfloat16", 1): (64, 64, 32),
    ("bfloat16", 2): (128, 16, 16),
}
"""By precision and stride: from where on tiles win the forward pass, and the gradients of the
input and of the weights. With fewer channels the transforms cost more than they save."""


@dataclass(frozen=True)
class Epilogue:
    """What a convolution does to its result before it stores it, in this order."""

    bias: bool = False
    residual: bool = False
    relu: bool = False


@dataclass(frozen=True)
class Convolution:
    """oneDNN's direct method, on NHWC maps. Weights and their gradients are float32 OIHW."""

    input_shape: tuple[int, ...]
    weight_shape: tuple[int, ...]
    dtype: str
    stride: tuple[int, ...] = (1, 1)
    padding: tuple[int, ...] = (0, 0)
    groups: int = 1
    epilogue: Epilogue = Epilogue()
    dilation: tuple[int, ...] = (1, 1)
    padding_after: tuple[int, ...] | None = None
    """Below and to the right, where it differs from `padding`."""

    @property
    def output_shape(self) -> tuple[int, ...]:
        batch, *size, _ = self.input_shape
        filters, _, *kernel = self.weight_shape
        pads = map(add, self.padding, self.padding_after or self.padding)
        axes = zip(size, pads, kernel, self.dilation, self.stride, strict=True)
        sides = ((n + pad - (k - 1) * gap - 1) // step + 1 for n, pad, k, gap, step in axes)
        return batch, *sides, filters

    def pack(self, weight: Buffer) -> Buffer:
        """`weight` in the form that `forward` takes."""
        return self._pack_for(_primitive(self, Arg.DST), weight)

    def forward(
        self, x: Buffer, packed: Buffer, bias: Buffer | None = None, residual: Buffer | None = None
    ) -> Buffer:
        y = Buffer.empty(self.output_shape, self.dtype)
        _primitive(self, Arg.DST)(x, packed, y, *(it for it in (bias, residual) if it is not None))
        return y

    def input_gradient(self, dy: Buffer, weight: Buffer) -> Buffer:
        primitive = _primitive(self, Arg.DIFF_SRC)
        dx = Buffer.empty(self.input_shape, self.dtype)
        primitive(dy, self._pack_for(primitive, weight), dx)
        return dx

    def weight_gradient(self, x: Buffer, dy: Buffer, out: Buffer) -> None:
        unpadded = not any(self.padding + (self.padding_after or ()))
        skips = self.weight_shape[2:] == (1, 1) and unpadded and self.stride != (1, 1)
        if skips and self.dtype == "float32" and self.input_shape[-1] % _CHANNEL_BLOCK:
            # Left to drop the skipped pixels itself, oneDNN 3.6 overruns its scratch memory.
            x = Buffer.of_array(np.asarray(x)[:, :: self.stride[0], :: self.stride[1]])
            replace(self, input_shape=x.shape, stride=(1, 1)).weight_gradient(x, dy, out)
            return
        primitive = _primitive(self, Arg.DIFF_WEIGHTS)
        packed = primitive.allocate(Arg.DIFF_WEIGHTS)
        primitive(x, dy, packed)
        reorder((primitive, Arg.DIFF_WEIGHTS), self._weights)(packed, out)

    def _pack_for(self, primitive: Primitive, weight: Buffer) -> Buffer:
        packed = primitive.allocate(Arg.WEIGHTS)
        reorder(self._weights, (primitive, Arg.WEIGHTS))(weight, packed)
        return packed

    @property
    def _weights(self) -> MemoryDesc:
        filters, *rest = self.weight_shape
        grouped = (self.groups, filters // self.groups, *rest)
        return MemoryDesc.dense(grouped if self.groups > 1 else self.weight_shape)


@library.cached
def _primitive(conv: Convolution, result: Arg) -> Primitive:
    """oneDNN's pass that computes `result`: the output, or one of the two gradients."""
    x = MemoryDesc.nhwc(conv.input_shape, conv.dtype).describe()
    y = MemoryDesc.nhwc(conv.output_shape, conv.dtype)
    weight_dtype = "float32" if result == Arg.DIFF_WEIGHTS else conv.dtype
    head = _DIRECT, x, MemoryDesc(conv._weights.shape, weight_dtype).describe()
    gaps, after = [it - 1 for it in conv.dilation], conv.padding_after or conv.padding
    tail = y.describe(), dims(*conv.stride), dims(*gaps), dims(*conv.padding), dims(*after)
    if result == Arg.DST:
        has_bias, has_residual, relu = astuple(conv.epilogue)
        roles = [Arg.SRC, Arg.WEIGHTS, result]
        roles += [Arg.BIAS] * has_bias + [Arg.RESIDUAL] * has_residual
        bias = MemoryDesc.dense(conv.weight_shape[:1]).describe() if has_bias else None
        arguments = engine(), library.FORWARD_TRAINING, *head, bias, *tail
        return Primitive("convolution_forward", arguments, roles, y if has_residual else None, relu)
    hint = _primitive(conv, Arg.DST).description
    if result == Arg.DIFF_SRC:
        roles = [Arg.DIFF_DST, Arg.WEIGHTS, result]
        return Primitive("convolution_backward_data", (engine(), *head, *tail, hint), roles)
    roles = [Arg.SRC, Arg.DIFF_DST, result]
    return Primitive("convolution_backward_weights", (engine(), *head, None, *tail, hint), roles)


class Im2col(Convolution):
    """One matrix product, which reads OIHW weights as they lie. It has no epilogue or groups.

    oneDNN's direct method rearranges the weights three times a step. Where the weights outweigh the
    maps, it is cheaper to rearrange the maps.
    """

    def pack(self, weight: Buffer) -> Buffer:
        return self._cast(weight)

    def forward(
        self, x: Buffer, packed: Buffer, bias: Buffer | None = None, residual: Buffer | None = None
    ) -> Buffer:
        inputs, weights, outputs = self._matrices
        y = Buffer.empty(self.output_shape, self.dtype)
        matmul(inputs, weights.transpose(1, 0), outputs)(self._patches(x), packed, y)
        return y

    def input_gradient(self, dy: Buffer, weight: Buffer) -> Buffer:
        inputs, weights, outputs = self._matrices
        patches = Buffer.empty(inputs.shape, self.dtype)
        matmul(outputs, weights, inputs)(dy, self.pack(weight), patches)
        if self._is_pointwise:
            return replace(patches, shape=self.input_shape)
        dx = Buffer.empty(self.input_shape)
        windows.col2im(patches, dx, dx.shape[0], w=self._windows)
        return self._cast(dx)

    def weight_gradient(self, x: Buffer, dy: Buffer, out: Buffer) -> None:
        inputs, weights, outputs = self._matrices
        gradient = weights._replace(dtype="float32")
        matmul(outputs.transpose(1, 0), inputs, gradient)(dy, self._patches(x), out)

    def _patches(self, x: Buffer) -> Buffer:
        if self._is_pointwise:
            return x
        patches = Buffer.empty(self._matrices[0].shape, self.dtype)
        windows.im2col(x, patches, x.shape[0], w=self._windows)
        return patches

    def _cast(self, source: Buffer) -> Buffer:
        if source.dtype == self.dtype:
            return source
        cast = Buffer.empty(source.shape, self.dtype)
        elementwise.copy(source, cast, source.size)
        return cast

    @property
    def _is_pointwise(self) -> bool:
        return (self.weight_shape[2:], self.stride, self.padding) == ((1, 1), (1, 1), (0, 0))

    @property
    def _matrices(self) -> list[MemoryDesc]:
        """The patches, the weights and the output."""
        *pixels, filters = self.output_shape
        rows, depth = prod(pixels), prod(self.weight_shape[1:])
        shapes = (rows, depth), (filters, depth), (rows, filters)
        return [MemoryDesc.dense(shape, self.dtype) for shape in shapes]

    @property
    def _windows(self) -> windows.Windows:
        sizes = self.input_shape[1:3], self.weight_shape[2:], self.stride, self.padding
        down, across = map(windows.Axis, *sizes)
        return windows.Windows(down, across, self.input_shape[-1])


@dataclass(frozen=True)
class Winograd(Convolution):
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
        winograd.weight_gradient(
            x, dy, gradients, *scratch, count, block, tiling=tiling, by_panels=by_panels
        )
        return winograd.restore_filters(gradients, out, copies, tiling=tiling)

    def _convolve(self, tiling: Tiling, *buffers: Buffer | None) -> None:
        size = FEWEST_TILES * (4 * per_word(self.dtype) if tiling.filters_are_distant else 2)
        count, block, by_panels = self._blocks(tiling, strip_height(tiling.panel), size)
        scratch = self._scratch(tiling, block, "float32")
        constants = {"tiling": tiling, "by_panels": by_panels, "relu": self.epilogue.relu}
        winograd.convolve(*buffers, *scratch, count, block, **constants)

    def _transform(self, weight: Buffer, tiling: Tiling, backward: bool) -> Buffer:
        shape = tiling.panels, tiling.algorithm.planes, tiling.filter_pitch
        filters = Buffer.empty(shape, self.dtype)
        winograd.transform_filters(weight, filters, tiling=tiling, backward=backward)
        return filters

    def _tiling(self, tile: int, backward: bool = False) -> Tiling:
        make = toom_cook.backward if backward else toom_cook.forward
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


@lru_cache(library.CACHED_PRIMITIVES)
def fastest(conv: Convolution, threads: int) -> Convolution:
    """The method for `conv`. Shapes decide, never timings, so that runs repeat."""
    # Matrix units outrun anything that these kernels can do with vectors.
    if conv.groups > 1 or (conv.dtype == "bfloat16" and library.has(library.Isa.AMX)):
        return conv
    if conv.dilation != (1, 1) or conv.padding_after not in (None, conv.padding):
        return conv
    filters, channels, *kernel = conv.weight_shape
    if tile := _best_tile(conv, threads):
        fewest = FEWEST_CHANNELS[conv.dtype, conv.stride[0]]
        forward, inputs, weights = (tile * (min(filters, channels) >= it) for it in fewest)
        return Winograd(**vars(conv), forward_tile=forward, input_tile=inputs, weight_tile=weights)
    weights_dominate = prod(conv.output_shape[:3]) <= 2 * max(filters, channels)
    if weights_dominate and not conv.epilogue.bias and channels >= LANES and prod(kernel) <= 9:
        return Im2col(**vars(conv))
    return conv


def _best_tile(conv: Convolution, threads: int) -> int:
    """The size of tile that takes the fewest products, or 0 if none saves enough."""
    if (conv.weight_shape[2:], conv.padding) != ((3, 3), (1, 1)):
        return 0
    if conv.stride not in ((1, 1), (2, 2)):
        return 0
    batch, height, width, filters = conv.output_shape
    costs = {0: 0.8 * 9 * batch * height * width}
    # Tiles of 4 magnify rounding errors too much for bfloat16, and at stride 2 outgrow the cache.
    for tile in (2, 4) if (conv.dtype, conv.stride) == ("float32", (1, 1)) else (2,):
        count = batch * ceil(height / tile) * ceil(width / tile)
        if max(count // FEWEST_TILES, filters // (4 * LANES)) >= threads:
            costs[tile] = toom_cook.forward(tile, conv.stride[0]).planes * (count + FILTER_COST)
    return min(costs, key=costs.__getitem__)
