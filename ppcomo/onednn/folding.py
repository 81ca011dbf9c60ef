"""Where nothing learns, a convolution takes in the bias, batch norm, residual and ReLU after it."""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ppcomo.graph.nodes import Graph
from ppcomo.onednn.buffer import Buffer, view
from ppcomo.onednn.convolution import Convolution, Epilogue
from ppcomo.onednn.kernels.elementwise import checksum
from ppcomo.onednn.library import threads

MOST_WEIGHTS = 2**23
"""A larger convolution gains little from folding, and its copy would double the model's size."""


@dataclass
class Chain:
    """A convolution and what follows it. The numbers are positions in the graph."""

    nodes: list[int]
    weight: int
    bias: int | None = None
    norm: tuple[int, ...] = ()
    residual: int | None = None
    relu: bool = False

    @property
    def epilogue(self) -> Epilogue:
        return Epilogue(bias=True, residual=self.residual is not None, relu=self.relu)


class Folded(NamedTuple):
    source: tuple
    """All that `weights` were made from."""
    weights: Buffer
    bias: Buffer


def chain_from(
    graph: Graph, readers: list[list[int]], start: int, ready: Container
) -> Chain | None:
    """As far as each node has one reader. A residual must be among those that are `ready`."""
    nodes, conv = graph.nodes, graph.nodes[start]
    chain, weight = Chain([start], conv.inputs[1]), nodes[conv.inputs[1]]
    if conv.needs_gradient or weight.op != "input" or np.prod(weight.shape) > MOST_WEIGHTS:
        return None

    def following(op: str) -> list[int] | None:
        """The other inputs of the next node, if that is an `op`."""
        reader, *others = readers[chain.nodes[-1]] or [-1]
        if others or reader < 0 or nodes[reader].op != op or nodes[reader].needs_gradient:
            return None
        return [it for it in nodes[reader].inputs if it != chain.nodes[-1]]

    def advance() -> None:
        chain.nodes += readers[chain.nodes[-1]]

    for other in following("add") or ():
        if nodes[other].op == "input" and nodes[other].shape == (1, conv.shape[1], 1, 1):
            chain.bias = other
            advance()
    if (norm := following("batch_norm")) and not nodes[readers[chain.nodes[-1]][0]].settings[0]:
        chain.norm = tuple(norm)
        advance()
    for other in following("add") or ():
        if other in ready and nodes[other].shape == conv.shape:
            chain.residual = other
            advance()
    if following("relu") is not None:
        chain.relu = True
        advance()
    return chain


def folded(
    chain: Chain, conv: Convolution, values: Mapping[int, Any], old: Folded | None
) -> Folded:
    """The packed weights and the bias. `old` weights serve again if they are still right."""

    def value(position: int) -> Any:
        return it if isinstance(it := values[position], float) else view(it).ravel()

    weight, scale = values[chain.weight], np.ones(conv.weight_shape[0], np.float32)
    bias = 0 * scale if chain.bias is None else value(chain.bias)
    if chain.norm:
        mean, variance, gain, shift, epsilon, _ = map(value, chain.norm)
        scale = gain / np.sqrt(variance + epsilon)
        bias = (bias - mean) * scale + shift
    # Only the values tell: `set_value` and Paddle's optimisers keep `inplace_version` as it is.
    source = threads(), checksum(Buffer.of_tensor(weight)), scale.tobytes()
    if old and old.source == source:
        return Folded(source, old.weights, Buffer.of_array(bias))
    weights = conv.pack(Buffer.of_array(view(weight) * scale.reshape(-1, 1, 1, 1)))
    return Folded(source, weights, Buffer.of_array(bias))
