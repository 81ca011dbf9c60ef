"""Chooses a dense convolution's method, and first widens one with too few channels."""

from dataclasses import dataclass, replace
from functools import lru_cache
from math import ceil, prod

import numpy as np

from ppcomo.onednn import library
from ppcomo.onednn.buffer import Buffer
from ppcomo.onednn.convolution import Convolution, Im2col
from ppcomo.onednn.kernels import widening
from ppcomo.onednn.kernels.values import LANES
from ppcomo.onednn.library import Arg
from ppcomo.onednn.winograd import Winograd, best_tile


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
        forward, inputs, weights = (best_tile(conv, it, threads) for it in passes)
        if forward or inputs or weights:
            return Winograd(
                **vars(conv), forward_tile=forward, input_tile=inputs, weight_tile=weights
            )
    return Im2col(**vars(conv)) if im2col else conv
