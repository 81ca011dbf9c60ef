"""Builds a graph from tensors and numbers."""

from numbers import Real
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from ppcomo.graph.nodes import Graph, Node, Shape


class Unsupported(Exception):
    """An operation that the graph, or its user, has no form for. The message says why."""


class Result(NamedTuple):
    """A node that no tensor stands for yet."""

    position: int
    shape: Shape


class Recorder:
    def __init__(self) -> None:
        self.graph = Graph()
        self.positions: dict[int, int] = {}
        """The node of each tensor that has been met, by the tensor's `id`."""

    def add(self, op: str, operands: Any, shape: Any, *settings: Any) -> Result:
        nodes = self.graph.nodes
        inputs = tuple([self.position(it) for it in operands])
        learns = op != "detach" and any(nodes[it].needs_gradient for it in inputs)
        nodes.append(Node(op, inputs, tuple(shape), settings, learns and paddle.is_grad_enabled()))
        return Result(len(nodes) - 1, nodes[-1].shape)

    def position(self, operand: Result | Tensor | float) -> int:
        if isinstance(operand, Result):
            return operand.position
        if isinstance(operand, Tensor):
            if id(operand) not in self.positions:
                self.positions[id(operand)] = self.add_input(operand)
            return self.positions[id(operand)]
        if isinstance(operand, float | int | Real):
            return self.add_value(Node("number", (), ()), float(operand))
        raise Unsupported(f"an operand of type {type(operand).__name__}")

    def add_input(self, tensor: Tensor) -> int:
        node = Node("input", (), tuple(tensor.shape), (), not tensor.stop_gradient)
        return self.add_value(node, tensor)

    def add_value(self, node: Node, value: Any) -> int:
        self.graph.values[len(self.graph.nodes)] = value
        self.graph.nodes.append(node)
        return len(self.graph.nodes) - 1

    def forget_from(self, count: int) -> None:
        """Remove all but the first `count` nodes."""
        for position in range(count, len(self.graph.nodes)):
            self.positions.pop(id(self.graph.values.pop(position, None)), None)
        del self.graph.nodes[count:]
