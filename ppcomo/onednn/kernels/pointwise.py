"""1 x 1 convolution, a block of pixels at a time, with the element-wise work around it in cache."""

from collections.abc import Iterator
from math import ceil
from typing import Any, NamedTuple

from ppcomo.onednn.kernels import gemm, stages
from ppcomo.onednn.kernels.gemm import Operand, per_word
from ppcomo.onednn.kernels.jit import Program, kernel
from ppcomo.onednn.kernels.stages import Rows, Stage
from ppcomo.onednn.kernels.values import LANES, LINE, Array, Lanes, Value

ROWS = 24
"""A block has a multiple of this many, which every height of strip divides."""


class Product(NamedTuple):
    """Of a block with `depth` channels, and weights that turn them into `width`."""

    depth: int
    width: int
    dtype: str

    @property
    def words(self) -> int:
        return ceil(self.depth / per_word(self.dtype))

    @property
    def packed_size(self) -> int:
        return self.words * padded(self.width)


def padded(channels: int) -> int:
    return LANES * ceil(channels / LANES)


def _panels(k: Program, channels: int) -> Iterator[tuple[Value, int, int]]:
    """As many columns as the registers hold: the first, their number, and a height of strip."""
    for first, width in k.strips(padded(channels), gemm.PANEL):
        yield first, width, min(gemm.SUMS * LANES // width, 12)


def pitch(channels: int) -> int:
    """Of a block's rows. A power of two would have them compete for a few sets of the cache."""
    return padded(channels) + 2 * LINE * (padded(channels) % 128 == 0)


def scratch_size(block: Any, channels: int, filters: int) -> Any:
    """For one thread, in float32: room for three blocks of each width."""
    return 3 * block * (pitch(channels) + pitch(filters))


@kernel
def pack(k: Program, weights: Array, packed: Array, *, product: Product, transposed: bool) -> None:
    """[depth, width], or its transpose -> [panel, word of depth, channel of the panel]."""
    depth, width, dtype = product
    packing = per_word(dtype)
    for first, panel, _ in _panels(k, width):
        for column in k.range(0, panel, LANES):
            c = Lanes(first + column).below(width)
            for word in k.share(product.words):
                steps = (word * packing + it for it in range(packing))
                one, *other = (
                    weights[(c * depth + it if transposed else c + it * width).only_if(it < depth)]
                    for it in steps
                )
                at = Lanes(first * product.words + word * panel + column)
                packed[at] = one.beside(*other) if other else one


@kernel
def forward(
    k: Program,
    before: Stage,
    packed: Array,
    after: Stage,
    scratch: Array,
    block: Value,
    *,
    product: Product,
) -> None:
    channels, filters, dtype = product
    y, x = _blocks(k, scratch, block, product, (filters, "float32"), (channels, dtype))
    stages.begin(k, after)
    for start, stop in k.share_blocks(before.images * before.pixels, block):
        stages.run(k, before, start, stop, x, pitch(channels))
        upcoming: list[Rows] = [(before, stop, block), (after, start, block)]
        _multiply(k, x, packed, y, stop - start, product, upcoming)
        stages.run(k, after, start, stop, y, pitch(filters))


@kernel
def backward(
    k: Program,
    dy_stage: Stage,
    x_stage: Stage | None,
    gradients: Array | None,
    packed: Array | None,
    after: Stage | None,
    scratch: Array,
    block: Value,
    *,
    product: Product,
) -> None:
    """Both gradients from one reading of dy. Each thread has its own copy of the weights'."""
    filters, channels, dtype = product
    kinds = [(it, dtype) for it in (filters, channels) * 2]
    dx, dy, x, *pairs = _blocks(k, scratch, block, product, (channels, "float32"), *kinds)
    gradients = gradients and k.own(gradients, filters * padded(channels))
    if after:
        stages.begin(k, after)
    for start, stop in k.share_blocks(dy_stage.images * dy_stage.pixels, block):
        stages.run(k, dy_stage, start, stop, dy, pitch(filters))
        if x_stage and gradients:
            stages.run(k, x_stage, start, stop, x, pitch(channels))
            operands = dy, x
            if dtype == "bfloat16":
                _interleave(k, dy, pairs[0], stop - start, filters)
                _interleave(k, x, pairs[1], stop - start, channels)
                operands = pairs[0], pairs[1]
            upcoming = [(dy_stage, stop, block), (after, start, block)]
            _add_outer_products(k, *operands, gradients, stop - start, product, upcoming)
        if after and packed:
            _multiply(k, dy, packed, dx, stop - start, product, [(x_stage, stop, block)])
            stages.run(k, after, start, stop, dx, pitch(channels))


def _blocks(
    k: Program, scratch: Array, block: Value, product: Product, *kinds: tuple[int, str]
) -> list[Array]:
    """Blocks of the given channels and types, in this thread's part of `scratch`."""
    rest, blocks = k.own(scratch, scratch_size(block, product.depth, product.width)), []
    for channels, dtype in kinds:
        blocks.append(rest.of(dtype))
        rest = rest.after(block * pitch(channels))
    return blocks


def _multiply(
    k: Program,
    x: Array,
    packed: Array,
    y: Array,
    rows: Value,
    product: Product,
    upcoming: list[Rows],
) -> None:
    depth, width, dtype = product
    a, out = Operand(x, pitch(depth) // per_word(dtype)), Operand(y, pitch(width))
    prefetch = stages.prefetcher(k, upcoming, rows * padded(width))
    for first, panel, height in _panels(k, width):
        b = Operand(packed.after(first * product.words), panel)
        for row in k.range(0, rows, height):
            prefetch(*(first * rows + it * panel for it in (row, (row + height).at_most(rows))))
            columns = out._replace(array=y.after(first))
            gemm.microkernel(k, a, b, columns, row, (height, panel), product.words)


def _interleave(k: Program, block: Array, pairs: Array, rows: Value, channels: int) -> None:
    """Puts two rows side by side, since the weights' gradient sums over them."""
    for row in k.range(0, rows, 2):
        for c in k.lanes(padded(channels)):
            at = c + row * pitch(channels)
            second = block[(at + pitch(channels)).only_if(row + 1 < rows)]
            pairs.of("float32")[c + row // 2 * pitch(channels)] = block[at].beside(second)


def _add_outer_products(
    k: Program,
    dy: Array,
    x: Array,
    gradients: Array,
    rows: Value,
    product: Product,
    upcoming: list[Rows],
) -> None:
    filters, channels, dtype = product
    packing = per_word(dtype)
    a, words = Operand(dy, 1, pitch(filters)), (rows + packing - 1) // packing
    prefetch = stages.prefetcher(k, upcoming, k.integer(filters * padded(channels)))
    for first, panel, most in _panels(k, channels):
        b = Operand(x.after(first * packing), pitch(channels))
        out = Operand(gradients.after(first), padded(channels))
        for row, height in k.strips(filters, most):
            prefetch(*(first * filters + it * panel for it in (row, row + height)))
            gemm.microkernel(k, a, b, out, row, (height, panel), words, add=rows > 0)
