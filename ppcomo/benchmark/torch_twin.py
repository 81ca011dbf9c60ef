"""A traced network in PyTorch, run as its authors would have written it there."""

from collections.abc import Callable
from functools import partial
from math import isclose
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ppcomo.graph.nodes import Graph, Node, Window
from ppcomo.utils.errors import UserError

Step = tuple[Callable[..., Any], tuple[int, ...]]
"""A function, and the nodes that are its arguments."""
_TORCH = {"add", "subtract", "multiply", "divide", "maximum", "minimum"}
_TORCH |= {"sigmoid", "tanh", "exp", "log", "sqrt", "abs", "clip"}
_ACTIVATIONS = {"relu": F.relu, "hardswish": F.hardswish, "swish": F.silu}
_OVERWRITABLE = ("conv", "matmul", "batch_norm", "add")
"""Their backward passes don't read their results."""


class TorchTwin(nn.Module):
    """It takes the arrays out of `graph`, and runs on any batch size. Returns a list of outputs."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.nodes, self.outputs, self.readers = graph.nodes, graph.outputs, graph.readers()
        self.values, self.weights = graph.values, nn.ParameterList()
        self.steps: dict[int, Step] = {}
        for index, node in enumerate(self.nodes):
            if node.inputs:
                self.steps[index] = self._step(index, node)
        # The step after which a hand-written forward would have let go of each map.
        last = {it: index for index, (_, inputs) in self.steps.items() for it in inputs}
        self.ends = {it: index for it, index in last.items() if it not in self.outputs}

    def forward(self, images: Tensor) -> list[Tensor]:
        values = self.values | {0: images}
        for index, (function, inputs) in self.steps.items():
            values[index] = function(*[values[it] for it in inputs])
            for it in inputs:
                if self.ends.get(it) == index:
                    values.pop(it, None)
        return [values[it] for it in self.outputs]

    def _step(self, index: int, node: Node) -> Step:
        op, inputs, shape, settings, _ = node
        x = inputs[0]
        match op:
            case "conv":
                self._learn(inputs[1], lambda it: it.to(memory_format=torch.channels_last))
                return partial(_conv, *settings), inputs
            case "matmul":
                self._learn(inputs[1], lambda it: it.T.contiguous())
                return F.linear, inputs
            case "add" if self._is_bias(x, inputs[1]):
                self._learn(inputs[1], torch.flatten)
                function, operands = self.steps.pop(x)
                return function, (*operands, inputs[1])
            case "add" if spare := [it for it in inputs if self._is_spare(it, shape)]:
                self._learn_all(inputs)
                return Tensor.add_, inputs if spare[0] == x else inputs[::-1]
            case "batch_norm":
                for it in inputs[1:3]:
                    self.values[it] = torch.as_tensor(self.values[it])
                self._learn_all(inputs[3:5])
                return partial(_batch_norm, *settings), inputs
            case "multiply" if self._is_mask(inputs[1]):
                mask = self.values.pop(inputs[1])
                if mask.shape == shape:
                    return partial(F.dropout, p=float((mask == 0).mean())), (x,)
                return lambda x: x * x.new_empty(len(x), *mask.shape[1:]).bernoulli_(0.9), (x,)
            case "hardtanh" if slope := self._hardsigmoid_slope(node):
                operands = self.steps.pop(self.steps.pop(x)[1][0])[1][:1]
                if isclose(slope, 1 / 6, rel_tol=1e-5):
                    return F.hardsigmoid, operands
                return lambda x: F.hardsigmoid(6 * slope * x), operands
            case "hardtanh":
                return partial(F.hardtanh, inplace=self._is_spare(x, shape)), inputs
            case "leaky_relu":
                return partial(F.leaky_relu, inplace=self._is_spare(x, shape)), inputs
            case _ if op in _ACTIVATIONS:
                return partial(_ACTIVATIONS[op], inplace=self._is_spare(x, shape)), inputs
            case _ if op in _TORCH:
                self._learn_all(inputs)
                return getattr(torch, op), inputs
            case "gelu":
                return F.gelu, inputs
            case "identity":
                return lambda x: x, inputs
            case "max_pool" | "avg_pool" if settings[0].padding == settings[0].padding_after:
                options = {"count_include_pad": settings[1]} if op == "avg_pool" else {}
                pool, window = getattr(F, f"{op}2d"), settings[0]
                return lambda x: pool(x, *window[:3], ceil_mode=window.ceil_mode, **options), inputs
            case "global_avg_pool":
                return partial(F.adaptive_avg_pool2d, output_size=1), inputs
            case "reshape":
                return lambda x: x.reshape(-1, *shape[1:]), inputs
            case "transpose":
                return lambda x: x.permute(*settings), inputs
            case "concat":
                return lambda *parts: torch.cat(parts, *settings), inputs
            case "slice":
                return self._slice(index, x, *settings)
        raise UserError(f"the benchmark has no PyTorch form of {op} {settings}")

    def _slice(self, index: int, x: int, axis: int, start: int, stop: int) -> Step:
        """Equal parts come from one `split`, whose backward pass is cheaper than the slices'."""
        size = stop - start
        if start % size or self.nodes[x].shape[axis] % size:
            return lambda x: x.narrow(axis, start, size), (x,)
        first = next(
            it
            for it in self.readers[x]
            if self.nodes[it][:3] == self.nodes[index][:3] and self.nodes[it].settings[0] == axis
        )
        self.steps.setdefault(-first, (lambda x: x.split(size, axis), (x,)))
        return itemgetter(start // size), (-first,)

    def _learn(self, index: int, arrange: Callable[[Tensor], Tensor] = lambda it: it) -> None:
        if not isinstance(self.values[index], Tensor):
            self.values[index] = nn.Parameter(arrange(torch.as_tensor(self.values[index])))
            self.weights.append(self.values[index])

    def _learn_all(self, inputs: tuple[int, ...]) -> None:
        for it in inputs:
            if it and self.nodes[it].op == "input":
                self._learn(it)

    def _is_spare(self, index: int, shape: tuple[int, ...]) -> bool:
        node = self.nodes[index]
        return node.op in _OVERWRITABLE and node.shape == shape and len(self.readers[index]) == 1

    def _is_bias(self, x: int, bias: int) -> bool:
        op, _, shape, *_ = self.nodes[x]
        wanted = {"conv": (1, *shape[1:2], 1, 1), "matmul": shape[1:]}.get(op)
        return self._is_spare(x, shape) and self.nodes[bias][:3] == ("input", (), wanted)

    def _is_mask(self, index: int) -> bool:
        """Only the masks of dropout and stochastic depth have a row for each image."""
        op, _, shape, *_ = self.nodes[index]
        return index > 0 and op == "input" and shape[:1] == self.nodes[0].shape[:1]

    def _hardsigmoid_slope(self, clip: Node) -> float | None:
        """The graph spells it `hardtanh(x * slope + 0.5, 0, 1)`."""
        shifted = self.nodes[clip.inputs[0]]
        if shifted.op != "add" or (scaled := self.nodes[shifted.inputs[0]]).op != "multiply":
            return None
        operands = scaled.inputs[1], shifted.inputs[1], *clip.inputs[1:]
        slope, *rest = [self.nodes[it].op == "number" and self.values[it] for it in operands]
        return slope if rest == [0.5, 0, 1] else None


def _conv(window: Window, groups: int, x: Tensor, weight: Tensor, bias: Any = None) -> Tensor:
    (top, left), (bottom, right) = padding, _ = window.padding, window.padding_after
    if (top, left) != (bottom, right):
        x, padding = F.pad(x, (left, right, top, bottom)), (0, 0)
    return F.conv2d(x, weight, bias, window.stride, padding, window.dilation, groups)


def _batch_norm(from_batch: bool, *operands: Any) -> Tensor:
    *tensors, epsilon, momentum = operands
    tensors = [it if isinstance(it, Tensor) else None for it in tensors]
    return F.batch_norm(*tensors, from_batch, 1 - momentum, epsilon)
