"""Convolution and its two gradients by three methods: direct, im2col and Winograd's."""

from dataclasses import astuple, dataclass, replace
from functools import lru_cache
from math import ceil, prod
from operator import add

import numpy as np

from ppcomo.onednn import library
from ppcomo.onednn.buffer import Buffer
from ppcomo.onednn.kernels import elementwise, toom_cook, widening, windows, winograd
from ppcomo.onednn.kernels.gemm import panel_width, per_word, strip_height
from ppcomo.onednn.kernels.tiling import FILTERS, PARTS, RESULT, Tiling
from ppcomo.onednn.kernels.toom_cook import Algorithm
from ppcomo.onednn.kernels.values import LANES
from ppcomo.onednn.library import Arg, MemoryDesc, Primitive, dims, engine, matmul, reorder, threads

_DIRECT = 1

TILES = 2, 4, 5
"""Each size needs kernels of its own, so there are few."""

MOST_GROWTH = {"float32": 10.8, "bfloat16": 2.9}
"""How far Winograd's method may magnify the rounding errors of its operands."""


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

    @property
    def _windows(self) -> windows.Windows:
        kernel = self.weight_shape[2:]
        return windows.Windows(self.input_shape[3], kernel, self.stride, self.padding)

    @property
    def _sizes(self) -> tuple[int, ...]:
        return *self.input_shape[1:3], *self.output_shape[:3]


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
        windows.col2im(patches, dx, *self._sizes, w=self._windows)
        return self._cast(dx)

    def weight_gradient(self, x: Buffer, dy: Buffer, out: Buffer) -> None:
        inputs, weights, outputs = self._matrices
        gradient = weights._replace(dtype="float32")
        matmul(outputs.transpose(1, 0), inputs, gradient)(dy, self._patches(x), out)

    def _patches(self, x: Buffer) -> Buffer:
        if self._is_pointwise:
            return x
        patches = Buffer.empty(self._matrices[0].shape, self.dtype)
        windows.im2col(x, patches, *self._sizes, w=self._windows)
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


@dataclass(frozen=True)
class Winograd(Convolution):
    """A tile is `tile` outputs wide, and as nearly square as `MOST_GROWTH` allows.

    Each pass has its own; where it is 0, oneDNN takes the pass.
    """

    forward_tile: int = 0
    input_tile: int = 0
    weight_tile: int = 0

    def pack(self, weight: Buffer) -> Buffer:
        if not self.forward_tile:
            return super().pack(weight)
        return _pass(self, Arg.DST, self.forward_tile, threads()).pack(weight)

    def forward(
        self, x: Buffer, packed: Buffer, bias: Buffer | None = None, residual: Buffer | None = None
    ) -> Buffer:
        if not self.forward_tile:
            return super().forward(x, packed, bias, residual)
        run = _pass(self, Arg.DST, self.forward_tile, threads())
        return run.convolve(x, packed, bias, residual, self.epilogue.relu)

    def input_gradient(self, dy: Buffer, weight: Buffer) -> Buffer:
        if not self.input_tile:
            return super().input_gradient(dy, weight)
        run = _pass(self, Arg.DIFF_SRC, self.input_tile, threads())
        return run.convolve(dy, run.pack(weight), None, None, relu=False)

    def weight_gradient(self, x: Buffer, dy: Buffer, out: Buffer) -> None:
        if not self.weight_tile:
            return super().weight_gradient(x, dy, out)
        run = _pass(self, Arg.DIFF_WEIGHTS, self.weight_tile, threads())
        return run.weight_gradient(x, dy, out)


class _Pass:
    """One pass of Winograd's method: its blocks, sized for 1 MB of cache a core, and its cost."""

    def __init__(self, conv: Convolution, result: Arg, tile: int, threads: int) -> None:
        self.backward = result == Arg.DIFF_SRC
        into = FILTERS if result == Arg.DIFF_WEIGHTS else RESULT
        down, across = _algorithms(conv, tile, self.backward)
        source, self.shape = (conv.input_shape, conv.output_shape)[:: -1 if self.backward else 1]
        batch, height, width, _ = self.shape
        tiles = batch * ceil(height / down.outputs) * ceil(width / across.outputs)
        sources, targets = source[3] // conv.groups, self.shape[3] // conv.groups
        data, filters, results = (len(down.matrix(it)) * len(across.matrix(it)) for it in PARTS)
        packing, depth = per_word(conv.dtype), LANES * ceil(sources / LANES)
        words = filters * sources * targets // packing
        distant, huge = words > 2**19, words > 5 * 2**19

        few = 9216 // (data + results) // 2 * 2
        cached = distant and (huge or tiles <= few)
        if into == FILTERS:  # Each block reads and writes the whole gradient.
            chunk, capacity = (
                _width(sources),
                packing * (48 if words < 2**20 else 128 if huge else 80),
            )
        elif cached:  # Each block transforms all the filters, which so never leave the cache.
            chunk, capacity = _width(sources, 64 * packing), few
        else:  # Each block reads all the filters. These hold whole strips of any height.
            chunk, capacity = depth, 48 if distant else 24
        channels = conv.groups, sources, targets, chunk, _width(targets)
        self.t = t = Tiling(down, across, conv.dtype, *channels, capacity, distant)
        self.raw = into == FILTERS or cached

        # Sharing panels has every member transform every input, which many channels repay.
        short = cached or tiles < threads * capacity
        teams = 1 if targets // threads >= (64 if short else 256) else threads
        multiple = 2 if cached or into == FILTERS else strip_height(t.panel)
        block = multiple * ceil(tiles / teams / ceil(tiles / teams / capacity) / multiple)
        self.teams = teams = min(teams, ceil(tiles / block))
        members, kept = min(threads // teams, t.panels), int(self.raw)
        busy = teams * members
        if into == FILTERS and tiles > teams * block:  # More members keep fewer filters at a time.
            members *= ceil(targets / members / (512 * data / t.products))
            kept = t.groups * ceil(t.panels / members) * t.chunks
        chunk_size, self.stack_size, panel_size = (it.size for it in t.stacks(into))
        self.room = t.chunks * chunk_size + panel_size + kept * self.stack_size
        self.sizes = self.room, block, teams, members, *source[:3], height, width

        # In float32 products. Transforming a number takes as long as 12 to 20.
        pairs = t.chunks * chunk * t.panels * t.panel
        each = t.products * pairs / packing + 14 * (data * depth + results * t.panels * t.panel)
        fixed = filters * pairs * (20 if distant and not self.raw else 12)
        fixed *= ceil(tiles / block) if cached and into == RESULT else 1
        # The kernels of larger tiles are a little less efficient, and round worse.
        penalty = (down.growth * across.growth) ** 0.12 * max(1, threads / 2 / busy)
        self.cost = conv.groups * (tiles * each + fixed) * penalty

    def pack(self, weight: Buffer) -> Buffer:
        if self.raw:
            return weight
        filters = Buffer.empty((self.t.groups, self.t.panels, self.stack_size))
        winograd.transform_filters(weight, filters, t=self.t, backward=self.backward)
        return filters

    def convolve(
        self, x: Buffer, filters: Buffer, bias: Buffer | None, residual: Buffer | None, relu: bool
    ) -> Buffer:
        y, scratch = Buffer.empty(self.shape, self.t.dtype), Buffer.empty((threads(), self.room))
        constants = {"t": self.t, "raw": self.raw, "backward": self.backward, "relu": relu}
        winograd.convolve(x, filters, y, bias, residual, scratch, *self.sizes, **constants)
        return y

    def weight_gradient(self, x: Buffer, dy: Buffer, out: Buffer) -> None:
        sums = Buffer.empty((self.teams, out.size)) if self.teams > 1 else out
        scratch = Buffer.empty((threads(), self.room))
        winograd.weight_gradient(x, dy, sums, scratch, *self.sizes, t=self.t)
        if self.teams > 1:
            winograd.add_up(sums, out, self.teams, out.size)


_pass = lru_cache(library.CACHED_PRIMITIVES)(_Pass)


def _width(channels: int, most: int = 0) -> int:
    """Of the equal pieces that need the least padding: `most` channels, or a panel, at most."""
    most = most or panel_width(channels)
    widths = range(most, min(LANES, most - 1, channels - 1), -LANES)
    return min(widths, key=lambda it: -channels % it)


def _algorithms(conv: Convolution, tile: int, backward: bool = False) -> list[Algorithm]:
    """Down and across."""
    make = toom_cook.backward if backward else toom_cook.forward
    axes = list(zip(conv.weight_shape[2:], conv.stride, conv.padding, strict=True))
    for height in range(tile, 1, -1):
        sides = (height, tile) if axes[1][0] > 1 else (tile, 1)
        both = [make(n if it[0] > 1 else 1, *it) for n, it in zip(sides, axes, strict=True)]
        if both[0].growth * both[1].growth <= MOST_GROWTH[conv.dtype]:
            break
    return both


@dataclass(frozen=True, kw_only=True)
class Widened(Convolution):
    """Too few channels for a vector, run as the `inner` convolution that `widen` gives."""

    inner: Convolution

    def pack(self, weight: Buffer) -> Buffer:
        return self.inner.pack(self._weight(weight))

    def forward(
        self, x: Buffer, packed: Buffer, bias: Buffer | None = None, residual: Buffer | None = None
    ) -> Buffer:
        return self.inner.forward(self._input(x), packed, bias, residual)

    def input_gradient(self, dy: Buffer, weight: Buffer) -> Buffer:
        if self.groups == 1:  # Images seldom need one.
            return super().input_gradient(dy, weight)
        return self.inner.input_gradient(dy, self._weight(weight))

    def weight_gradient(self, x: Buffer, dy: Buffer, out: Buffer) -> None:
        wide = Buffer.empty(self.inner.weight_shape)
        self.inner.weight_gradient(self._input(x), dy, wide)
        widening.gather(wide, self._places[1], out, out.size)

    def _input(self, x: Buffer) -> Buffer:
        if self.groups > 1:
            return x
        y = Buffer.empty(self.inner.input_shape, x.dtype)
        widening.space_to_depth(x, y, *x.shape[1:3], *y.shape[:3], w=self._windows)
        return y

    def _weight(self, weight: Buffer) -> Buffer:
        wide = Buffer.empty(self.inner.weight_shape)
        widening.gather(weight, self._places[0], wide, wide.size)
        return wide

    @property
    def _places(self) -> tuple[Buffer, Buffer]:
        stride = self.stride if self.groups == 1 else None
        return _places(self.weight_shape, self.inner.weight_shape, stride)


@lru_cache(16)
def _places(narrow: tuple, wide: tuple, stride: tuple | None) -> tuple[Buffer, Buffer]:
    """For `gather`: of the wide weights among the narrow ones, and the reverse."""
    (n, c, i, j), channels = np.indices(narrow, sparse=True), narrow[1]
    if stride:
        (i, down), (j, across) = divmod(i, stride[0]), divmod(j, stride[1])
        c = c + (down * stride[1] + across) * channels
    else:
        c = c + n // channels * channels % LANES
    among_wide = np.ravel_multi_index((n, c, i, j), wide).ravel()
    among_narrow = np.zeros(prod(wide))
    among_narrow[among_wide] = np.arange(among_wide.size) + 1
    return Buffer.of_array(among_narrow), Buffer.of_array(among_wide + 1)


def widen(conv: Convolution) -> Convolution | None:
    """Merges narrow groups, with zeros between them, or turns a stem's stride into channels."""
    filters, channels, *kernel = conv.weight_shape
    if conv.groups > 1 and channels in (4, LANES // 2) and filters == conv.input_shape[3]:
        merged = replace(conv, weight_shape=(filters, LANES, *kernel), groups=filters // LANES)
        return None if filters % LANES else merged
    if conv.groups > 1 or channels > 4 or min(kernel) < 5 or conv.stride == (1, 1):
        return None
    batch, *size, _ = conv.output_shape
    kernel = [ceil(n / step) for n, step in zip(kernel, conv.stride, strict=True)]
    size = [n + taps - 1 for n, taps in zip(size, kernel, strict=True)]
    channels *= prod(conv.stride)
    shapes = (batch, *size, channels), (filters, channels, *kernel)
    return Convolution(*shapes, conv.dtype, epilogue=conv.epilogue)


@lru_cache(library.CACHED_PRIMITIVES)
def fastest(conv: Convolution, threads: int) -> Convolution:
    """The method for `conv`. Shapes decide, never timings, so that runs repeat."""
    # Matrix units outrun anything that these kernels can do with vectors.
    if conv.dilation != (1, 1) or (conv.dtype == "bfloat16" and library.has(library.Isa.AMX)):
        return conv
    filters, channels, *kernel = conv.weight_shape
    pixels, strided = prod(conv.output_shape[:3]), conv.stride != (1, 1)
    wide = widen(conv) if conv.groups > 1 or pixels >= 2**14 else None
    if wide and isinstance(inner := fastest(wide, threads), Winograd):
        return Widened(**vars(conv), inner=inner)
    plain = conv.groups == 1 and conv.padding_after in (None, conv.padding)
    im2col = plain and not conv.epilogue.bias and channels >= LANES and prod(kernel) <= 9
    im2col &= pixels <= 2 * max(filters, channels)
    if min(filters // conv.groups, channels) >= 8 and not (im2col and strided and pixels < 64):
        passes = Arg.DST, Arg.DIFF_SRC, Arg.DIFF_WEIGHTS
        forward, inputs, weights = (_best_tile(conv, it, threads) for it in passes)
        if forward or inputs or weights:
            return Winograd(
                **vars(conv), forward_tile=forward, input_tile=inputs, weight_tile=weights
            )
    return Im2col(**vars(conv)) if im2col else conv


def _best_tile(conv: Convolution, result: Arg, threads: int) -> int:
    """The size of tile that costs least, or 0 if the direct method does."""
    _, channels, *kernel = conv.weight_shape
    if max(kernel) == 1 or any(
        step > min(2, n) for n, step in zip(kernel, conv.stride, strict=True)
    ):
        return 0
    # oneDNN rearranges each weight, and is less efficient with few channels.
    each = prod(conv.output_shape[:3]) / per_word(conv.dtype) * (1 + 8 / channels) + 40
    costs = {0: prod(conv.weight_shape) * each}
    for tile in (it for it in TILES if it + max(kernel) - 1 <= len(toom_cook.POINTS)):
        down, across = _algorithms(conv, tile)
        small = len(down.products) * len(across.products) <= 81
        if small and down.growth * across.growth <= MOST_GROWTH[conv.dtype]:
            costs[tile] = _Pass(conv, result, tile, threads).cost
    return min(costs, key=costs.__getitem__)
