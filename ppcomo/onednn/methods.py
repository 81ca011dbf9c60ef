"""Chooses how to compute a convolution. Shapes decide, never timings, so that runs repeat."""

from functools import lru_cache
from math import ceil, prod

from ppcomo.onednn import winograd
from ppcomo.onednn.convolution import Convolution
from ppcomo.onednn.kernels.values import LANES
from ppcomo.onednn.library import Isa, has
from ppcomo.onednn.primitives import CACHED_PRIMITIVES
from ppcomo.onednn.tiled import FEWEST_TILES, Tiled
from ppcomo.onednn.unfolded import Unfolded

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


@lru_cache(CACHED_PRIMITIVES)
def fastest(conv: Convolution, threads: int) -> Convolution:
    # Matrix units outrun anything that these kernels can do with vectors.
    if conv.groups > 1 or (conv.dtype == "bfloat16" and has(Isa.AMX)):
        return conv
    filters, channels, *kernel = conv.weight_shape
    if tile := _best_tile(conv, threads):
        fewest = FEWEST_CHANNELS[conv.dtype, conv.stride[0]]
        forward, inputs, weights = (tile * (min(filters, channels) >= it) for it in fewest)
        return Tiled(**vars(conv), forward_tile=forward, input_tile=inputs, weight_tile=weights)
    weights_dominate = prod(conv.output_shape[:3]) <= 2 * max(filters, channels)
    if weights_dominate and not conv.epilogue.bias and channels >= LANES and prod(kernel) <= 9:
        return Unfolded(**vars(conv))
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
            costs[tile] = winograd.forward(tile, conv.stride[0]).planes * (count + FILTER_COST)
    return min(costs, key=costs.__getitem__)
