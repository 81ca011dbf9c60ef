"""1 x 1 convolution, a block of pixels at a time, with the element-wise work around it in cache."""

from math import ceil
from typing import NamedTuple

from ppcomo.onednn.kernels import gemm, stages
from ppcomo.onednn.kernels.gemm import Operand, padded, panel_width, per_word, strip_height
from ppcomo.onednn.kernels.jit import Program, kernel
from ppcomo.onednn.kernels.stages import Rows, Stage
from ppcomo.onednn.kernels.values import LANES, Array, Lanes, Value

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


def pitch(channels: int) -> int:
    """Of a block's rows. A power of two would have them compete for a few sets of the cache."""
    return padded(channels) + 2 * LANES * (padded(channels) % 128 == 0)


def scratch_size(block: Value | int, channels: int, filters: int) -> Value | int:
    """For one thread, in float32: room for three blocks of each width."""
    return 3 * block * (pitch(channels) + pitch(filters))


@kernel
def pack(k: Program, weights: Array, packed: Array, *, product: Product, transposed: bool) -> None:
    """[depth, width], or its transpose -> [panel, word of depth, channel of the panel]."""
    depth, width, dtype = product
    panel, packing = panel_width(width), per_word(dtype)
    for job in k.share(padded(width) // panel * product.words):
        first, word = job // product.words * panel, job % product.words
        for column in k.range(0, panel, LANES):
            steps = [word * packing + it for it in range(packing)]
            columns = [Lanes(first + column).below(width).only_if(it < depth) for it in steps]
            one, *other = (
                weights[c * depth + step if transposed else c + step * width]
                for c, step in zip(columns, steps, strict=True)
            )
            packed[Lanes(job * panel + column)] = one.beside(*other) if other else one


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
        upcoming = [(before, stop, block), (after, start, block)]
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
    k: Program, x: Array, packed: Array, y: Array, rows: Value, product: Product, upcoming: list[Rows]
) -> None:
    depth, width, dtype = product
    panel = panel_width(width)
    a, height = Operand(x, pitch(depth) // per_word(dtype)), strip_height(panel)
    strips, panels = (rows + height - 1) // height, padded(width) // panel
    for index in k.range(0, panels):
        b = Operand(packed.after(index * panel * product.words), panel)
        out = Operand(y.after(index * panel), pitch(width))
        for strip in k.range(0, strips):
            stages.prefetch(k, upcoming, index * strips + strip, strips * panels)
            gemm.microkernel(k, a, b, out, strip * height, (height, panel), product.words)


def _interleave(k: Program, block: Array, pairs: Array, rows: Value, channels: int) -> None:
    """Puts two rows side by side, since the weights' gradient sums over them."""
    for row in k.range(0, rows, 2):
        for c in k.lanes(padded(channels)):
            at = c + row * pitch(channels)
            second = block[(at + pitch(channels)).only_if(row + 1 < rows)]
            pairs.of("float32")[c + row // 2 * pitch(channels)] = block[at].beside(second)


def _add_outer_products(
    k: Program, dy: Array, x: Array, gradients: Array, rows: Value, product: Product, upcoming: list[Rows]
) -> None:
    filters, channels, dtype = product
    panel, packing = panel_width(channels), per_word(dtype)
    a, words = Operand(dy, 1, pitch(filters)), (rows + packing - 1) // packing
    for first in k.range(0, padded(channels), panel):
        b = Operand(x.after(first * packing), pitch(channels))
        out = Operand(gradients.after(first), padded(channels))
        strips = ceil(filters / strip_height(panel))
        for row, height in k.strips(filters, strip_height(panel)):
            step = first // panel * strips + row // strip_height(panel)
            stages.prefetch(k, upcoming, step, k.integer(padded(channels) // panel * strips))
            gemm.microkernel(k, a, b, out, row, (height, panel), words, add=rows > 0)
