"""The paper's rule for where COMO goes, applied to the calls of any network.

In a residual block: the projection shortcut, and never the residual branch. In a plain stack: a
convolution that raises the channels and either strides or follows a pool. Never the stem.
"""

import math
from itertools import permutations

from paddle import nn

from ppcomo.arch.como import COMO
from ppcomo.arch.dataflow import Call

Relation = dict[Call, set[Call]]


def reduction_layers(calls: list[Call]) -> list[Call]:
    """The calls of plain convolutions that the rule picks, in order."""
    feeders, lineage = _convolutions_before(calls)
    projections: set[Call] = set()
    branches: set[Call] = set()
    for terms in {_summed(call, feeders[call]) for call in calls}:
        for one, other in permutations(terms, 2):
            path, other_path = lineage[one] - lineage[other], lineage[other] - lineage[one]
            branches |= path
            # Beside a branch of one convolution, it is the smaller one, and changes the shape.
            reshapes = other_path and _area(other) > _area(one) and one.reads != one.makes
            if path == {one} and (len(other_path) > 1 or reshapes):
                projections.add(one)

    def reduces(call: Call) -> bool:
        maps = {math.prod(it.makes[1:]) for it in feeders[call]} - {1}  # A gate has one pixel.
        follows_pool = min(maps, default=0) > _pixels(call)
        strides = max(call.layer._stride) > 1
        is_linear = _pixels(call) == _area(call) == 1  # In a gate or a head.
        return call.makes[0] > call.reads[0] and (strides or follows_pool) and not is_linear

    return [
        call
        for call in lineage
        if isinstance(call.layer, nn.Conv2D)
        and feeders[call]
        and "stem" not in call.name.lower().replace("_", ".").split(".")
        and (call in projections or (call not in branches and reduces(call)))
    ]


def _convolutions_before(calls: list[Call]) -> tuple[Relation, Relation]:
    """For each call the nearest convolutions before it; for each of those, itself and all."""
    feeders: Relation = {}
    lineage: Relation = {}
    for call in calls:
        feeders[call] = set().union(
            *({it} if it in lineage else feeders[it] for it in call.sources)
        )
        if isinstance(call.layer, nn.Conv2D | COMO):
            lineage[call] = {call}.union(*(lineage[it] for it in feeders[call]))
    return feeders, lineage


def _summed(call: Call, feeders: set[Call]) -> frozenset[Call]:
    """The feeders that each fill the call's whole input, so that they weren't concatenated."""
    return frozenset(
        it for it in feeders if call.reads[:1] in (it.makes[:1], (math.prod(it.makes),))
    )


def _pixels(call: Call) -> int:
    return math.prod(call.reads[1:])


def _area(call: Call) -> int:
    conv = call.layer.conv if isinstance(call.layer, COMO) else call.layer
    return math.prod(conv.weight.shape[2:])
