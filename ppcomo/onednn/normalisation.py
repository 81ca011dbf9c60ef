"""Batch norm, as z * scale + shift. Only its sums take a pass over the map, often a shared one."""

from math import prod

from ppcomo.onednn.buffer import planning
from ppcomo.onednn.formula import Formula, count
from ppcomo.onednn.fusion import is_fused, store, sums
from ppcomo.onednn.tape import Map, Tape


def batch_norm(tape: Tape, x: Map, *parameters: Map, from_batch: bool) -> Map:
    old_mean, old_variance, weight, bias, epsilon, momentum = (it.data for it in parameters)
    z, size = x.data, count(prod(x.data.shape[:3]))
    if from_batch:
        # In float64 the variance doesn't cancel away under a large mean.
        mean, square = (it / size for it in sums(z.widened(), z.widened() * z.widened()))
        variance = (square - mean * mean).at_least(0)
        pairs = (old_mean, mean), (old_variance, variance)
        running = [(momentum * old + (1 - momentum) * new, old) for old, new in pairs]
    else:
        mean, variance, running = old_mean.copy(), old_variance, []
    precision = 1 / (variance + epsilon).sqrt()
    scale = weight * precision
    shift = bias - mean * scale
    is_first_use = old_mean.sources().isdisjoint(planning.get().last)
    store(mean, precision, scale, shift, also=running)
    if is_first_use and not from_batch:
        planning.get().hoist()

    def backward(dy: Formula) -> list[Formula | None]:
        # It is read again below: store it if that is free, or if it spares reading several maps.
        dy.keep |= is_fused(dy) or len(dy.sources() - z.sources()) > 1
        if not from_batch and not any(it.learns for it in parameters):
            return [dy * scale, None, None]
        total, weighted = sums(dy, dy * (z - mean))
        d_weight = weighted * precision
        if not from_batch:
            return [dy * scale, d_weight, total]
        slope = 0 - scale * precision * d_weight / size
        offset = 0 - scale * total / size - slope * mean
        store(d_weight, total, slope, offset)
        return [dy * scale + (z * slope + offset), d_weight, total]

    return tape.record(z * scale + shift, backward, x, *parameters[2:4])
