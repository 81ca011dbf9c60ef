"""The graph: a list of operations, each after those that it reads. Maps are NCHW.

| op | inputs | settings |
| --- | --- | --- |
| `input`, `number` | none: the value is in `Graph.values` | |
| `conv` | x, weight | `Window`, groups |
| `batch_norm` | x, mean, variance, weight, bias, epsilon, momentum | whether it uses the batch |
| `max_pool`, `avg_pool` | x | `Window`, whether padding counts |
| `global_avg_pool` | x | |
| `matmul` | x, weight | |
| `reshape` | x | |
| `transpose` | x | the order of the axes |
| `slice` | x | axis, start, stop |
| `concat` | the parts | axis |
| those of `ELEMENTWISE` | broadcast against each other | |
| `unknown` | the tensors that it took | Paddle's name for it, and why it is unknown |
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

Shape = tuple[int, ...]

ELEMENTWISE = frozenset(
    {"identity", "detach", "add", "subtract", "multiply", "divide", "maximum", "minimum"}
    | {"relu", "hardswish", "sigmoid", "swish", "tanh", "gelu", "exp", "log", "sqrt", "abs"}
    # These also take bounds, or a slope. A pair differs only in the gradient at the corners.
    | {"clip", "hardtanh", "leaky_relu", "prelu"}
)


class Window(NamedTuple):
    """Each field has the height, then the width."""

    kernel: Shape
    stride: Shape
    padding: Shape
    padding_after: Shape
    dilation: Shape = (1, 1)
    ceil_mode: bool = False

    def output_size(self, size: Shape) -> Shape:
        return tuple(
            (n + before + after - gap * (k - 1) - 1 + self.ceil_mode * (step - 1)) // step + 1
            for n, k, step, before, after, gap in zip(size, *self[:5], strict=True)
        )

    def __repr__(self) -> str:
        named = (f"{name} {value}" for name, value in self._asdict().items() if value)
        return ", ".join(it for it in named if it != "dilation (1, 1)")


class Node(NamedTuple):
    op: str
    inputs: tuple[int, ...]
    """Positions in the graph."""
    shape: Shape
    settings: tuple = ()
    needs_gradient: bool = False


@dataclass
class Graph:
    """`nodes` hold no tensors and no numbers, so calls that do the same have equal ones."""

    nodes: list[Node] = field(default_factory=list)
    values: dict[int, Any] = field(default_factory=dict)
    outputs: list[int] = field(default_factory=list)

    def readers(self) -> list[list[int]]:
        """For each node, the nodes that read it. An output also has the reader -1."""
        readers: list[list[int]] = [[] for _ in self.nodes]
        for index, node in enumerate(self.nodes):
            for source in node.inputs:
                readers[source].append(index)
        for output in self.outputs:
            readers[output].append(-1)
        return readers

    def __str__(self) -> str:
        def name(index: int) -> str:
            node = self.nodes[index]
            if node.op == "number":
                return f"{self.values[index]:g}"
            return f"%{index}{list(node.shape)}" if node.op == "input" else f"%{index}"

        lines = []
        for index, (op, inputs, shape, settings, _) in enumerate(self.nodes):
            if inputs:
                arguments = ", ".join([*map(name, inputs), *map(str, settings)])
                lines.append(f"%{index} = {op}({arguments}) -> {list(shape)}")
        return "\n".join([*lines, f"return {', '.join(map(name, self.outputs))}"])
