"""Where COMO goes in any network. Never in the stem.

The paper's rule. In a residual block: the projection shortcut, and never the residual branch. In a
plain stack: a convolution that raises the channels and either strides or follows a pool.

Ours, for a depthwise-separable network, where no one convolution does both: the depthwise
convolutions that stride.
"""

from itertools import permutations
from math import prod

from paddle import nn

from ppcomo.arch.como import COMO
from ppcomo.graph.nodes import Shape
from ppcomo.graph.tracing import Call, Trace


def conv_calls(graph: Trace) -> list[Call]:
    """Those of COMO layers, and of the convolutions outside them."""
    inner = {it.layer.conv for it in graph.calls if isinstance(it.layer, COMO)}
    convs = (it for it in graph.calls if isinstance(it.layer, nn.Conv2D | COMO))
    return [it for it in convs if it.layer not in inner]


def reduction_layers(graph: Trace) -> list[Call]:
    """The calls of plain convolutions that the rules pick, in order."""
    shapes = [node.shape[1:] for node in graph.nodes]
    feeders, lineage = _convolutions_before(graph)
    projections: set[Call] = set()
    branches: set[Call] = set()
    ends = {end for call in graph.calls for end in (call.input, call.output)}
    for terms in {_summed(shapes, end, feeders[end]) for end in ends}:
        for one, other in permutations(terms, 2):
            path, other_path = lineage[one] - lineage[other], lineage[other] - lineage[one]
            branches |= path
            # Beside a branch of one convolution, it is the smaller one, and changes the shape.
            is_smaller = other_path and _area(other) > _area(one)
            reshapes = is_smaller and shapes[one.input] != shapes[one.output]
            if path == {one} and (len(other_path) > 1 or reshapes):
                projections.add(one)

    def reduces(call: Call) -> bool:
        channels, pixels = shapes[call.input][0], prod(shapes[call.input][1:])
        maps = {prod(shapes[it.output][1:]) for it in feeders[call.input]} - {1}  # Not a gate's.
        shrinks = _strides(call) or min(maps, default=0) > pixels
        is_linear = pixels == _area(call) == 1  # In a gate or a head.
        return shapes[call.output][0] > channels and shrinks and not is_linear

    after_stem = [
        call
        for call in lineage
        if isinstance(call.layer, nn.Conv2D)
        and feeders[call.input]
        and "stem" not in call.name.lower().replace("_", ".").split(".")
    ]
    papers = [it for it in after_stem if it in projections or (it not in branches and reduces(it))]
    return papers or [
        it for it in after_stem if _strides(it) and it.layer._groups == it.layer._in_channels > 1
    ]


def _convolutions_before(graph: Trace) -> tuple[list[set[Call]], dict[Call, set[Call]]]:
    """For each node the nearest convolutions up to it; for each of those, itself and all before."""
    makers = {call.output: call for call in conv_calls(graph)}
    feeders: list[set[Call]] = []
    lineage: dict[Call, set[Call]] = {}
    for position, node in enumerate(graph.nodes):
        nearest = set().union(*(feeders[it] for it in node.inputs if node.op != "detach"))
        feeders.append({makers[position]} if position in makers else nearest)
        if call := makers.get(position):
            lineage[call] = {call}.union(*(lineage.get(it, ()) for it in feeders[call.input]))
    return feeders, lineage


def _summed(shapes: list[Shape], position: int, feeders: set[Call]) -> frozenset[Call]:
    """The feeders that each fill the node's whole map, so that they weren't concatenated."""
    return frozenset(
        it
        for it in feeders
        if shapes[position][:1] in (shapes[it.output][:1], (prod(shapes[it.output]),))
    )


def _strides(call: Call) -> bool:
    return max(call.layer._stride) > 1


def _area(call: Call) -> int:
    conv = call.layer.conv if isinstance(call.layer, COMO) else call.layer
    return prod(conv.weight.shape[2:])
