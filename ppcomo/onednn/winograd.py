"""Convolution by Winograd's method: the tiles and blocks of each pass, and their cost."""

from dataclasses import dataclass
from functools import lru_cache
from math import ceil, prod

from ppcomo.onednn import library
from ppcomo.onednn.buffer import Buffer
from ppcomo.onednn.convolution import Convolution
from ppcomo.onednn.kernels import toom_cook, winograd
from ppcomo.onednn.kernels.gemm import panel_width, per_word, strip_height
from ppcomo.onednn.kernels.tiling import FILTERS, PARTS, RESULT, Tiling
from ppcomo.onednn.kernels.toom_cook import Algorithm
from ppcomo.onednn.kernels.values import LANES
from ppcomo.onednn.library import Arg, threads

TILES = 2, 4, 5
"""Each size needs kernels of its own, so there are few."""

MOST_GROWTH = {"float32": 10.8, "bfloat16": 2.9}
"""How far Winograd's method may magnify the rounding errors of its operands."""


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


def best_tile(conv: Convolution, result: Arg, threads: int) -> int:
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
