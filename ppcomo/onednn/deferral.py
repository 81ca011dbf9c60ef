"""Puts off the operations that the kernels have, until something needs their results.

The model's own code runs at every call, so there is no stale trace to guard against. It gets
tensors that have a shape but no memory yet. An operation that can't be put off first has all the
others run, and then runs on stock Paddle. So does the end of the call.
"""

import weakref
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor
from paddle.base import core

from ppcomo.graph import operations
from ppcomo.graph.interception import tensors_in
from ppcomo.graph.nodes import Graph, Node
from ppcomo.graph.recording import Recorder, Result, Unsupported
from ppcomo.onednn import lowering

_DENSE = core.VarDesc.VarType(7)  # Its name differs between Paddle 2 and 3.
_HEAVY = {"conv2d", "depthwise_conv2d", "batch_norm", "pool2d", "linear"}
"""Worth converting a tensor for. Other operations are put off only if an operand already is."""
_READ_ONLY_THE_SHAPE = {"shape", "shape64", "full_like", "empty_like"}
_WRITE = {"_setitem_dygraph", "get_tensor", "set_tensor", "data", "PyLayer", "run_backward"}
"""These may change any tensor, like those whose names end in an underscore."""
_VIEW = {"_getitem_dygraph", "detach", "reshape", "flatten", "squeeze", "unsqueeze", "transpose"}
"""In Paddle, the result of these may lie in the memory of their first operand."""

Run = Callable[[Graph, list[Tensor]], None]
"""Fills a tensor for each of a graph's outputs."""


class _View(NamedTuple):
    tensor: weakref.ref
    ways: list[tuple[weakref.ref, list]]
    """Each tensor that it is a view of, the earliest first, with the calls that lead from there."""


class Deferral(Recorder):
    def __init__(self, run: Run, report: Callable[[str, bool], None]) -> None:
        """`report` is told why an operation runs on stock Paddle, and whether that costs time."""
        super().__init__()
        self._run, self._report = run, report
        self._pending: dict[int, weakref.ref] = {}
        """The tensors without memory that anyone still holds, by their nodes."""
        self._views: dict[int, _View] = {}
        """Those of `_VIEW` that were put off, by their `id`."""

    def listen(self, name: str, function: Callable, arguments: tuple, options: dict) -> Any:
        if not paddle.in_dynamic_mode():  # `to_static` is building a program.
            return function(*arguments, **options)
        nodes, waits, met = self.graph.nodes, False, []
        for tensor in tensors_in((*arguments, *options.values())):
            if (position := self.positions.get(id(tensor))) is not None:
                if tensor.stop_gradient == nodes[position].needs_gradient:  # It was set by hand.
                    self.flush()
                    return self.listen(name, function, arguments, options)
                waits |= position in self._pending
                met.append(position)
        if waits and name == "place":
            return paddle.CPUPlace()
        if waits and name in _READ_ONLY_THE_SHAPE:
            return function(paddle.empty(arguments[0].shape, "float32"), *arguments[1:], **options)
        if waits or name in _HEAVY or "conv" in name:
            try:
                result = self._put_off(name, arguments, options)
            except Unsupported as why:
                self.flush()
                self._report(f"{name.strip('_')}: {why}", _is_costly(name, arguments, options))
            else:
                if name in _VIEW and arguments:
                    self._note_view(result, function, arguments, options)
                return result
        elif _writes(name, options) or any(map(self._is_statistic, met)):
            self.flush()
        return function(*arguments, **options)

    @property
    def is_waiting(self) -> bool:
        return bool(self._pending)

    def images(self, array: np.ndarray) -> Tensor:
        """A tensor for NCHW images. They take no reordering if their memory is NHWC."""
        if array.ndim != 4 or not array.size:
            return paddle.to_tensor(array)
        source = self.add_value(Node("input", (), array.shape, ("NHWC",)), array)
        return self._tensor(self.add("identity", [Result(source, array.shape)], array.shape))

    def add_input(self, tensor: Tensor) -> int:
        usual = tensor.dtype == paddle.float32 and tensor.is_dense() and tensor.place.is_cpu_place()
        operations.require(usual, "dtype or device")
        return super().add_input(tensor)

    def flush(self) -> None:
        graph, held = self.graph, {position: it() for position, it in self._pending.copy().items()}
        self._pending.clear()
        self.graph, self.positions = Graph(), {}
        for part, outputs in _parts(graph, held):
            flags = [it.stop_gradient for it in outputs]
            self._run(part, outputs)
            for tensor, flag in zip(outputs, flags, strict=True):
                tensor.stop_gradient = flag
        self._join_views()

    def _note_view(self, view: Tensor, function: Callable, arguments: tuple, options: dict) -> None:
        base, *rest = arguments
        ways: list[tuple[weakref.ref, list]] = [(weakref.ref(base), [])]
        if (earlier := self._views.get(id(base))) and earlier.tensor() is base:
            ways = earlier.ways + ways
        step = function, rest, options
        self._views[id(view)] = _View(weakref.ref(view), [(a, [*b, step]) for a, b in ways])

    def _join_views(self) -> None:
        """The kernels gave each view its own memory, but a write has to reach its base too."""
        for tensor, ways in self._views.values():
            held = ((base, steps) for it, steps in ways if (base := it()) is not None)
            if (view := tensor()) is not None and (way := next(held, None)):
                shared = way[0].detach()
                for function, rest, options in way[1]:
                    shared = function(shared, *rest, **options)
                # A backward pass may still read its own memory, and holds the tensor until then.
                weakref.finalize(view, id, view.detach())
                shared._share_underline_tensor_to(view)
        self._views.clear()

    def _is_statistic(self, position: int) -> bool:
        """Whether a batch norm that has been put off may still update it."""
        return any(it.op == "batch_norm" and position in it.inputs[1:3] for it in self.graph.nodes)

    def _put_off(self, name: str, arguments: tuple, options: dict) -> Any:
        nodes, count = self.graph.nodes, len(self.graph.nodes)
        results = operations.record(self, name, arguments, options)
        try:
            for node in nodes[count:]:
                if node.inputs:
                    lowering.check(nodes, node)
        except Unsupported:
            self.forget_from(count)
            raise
        if isinstance(results, Result):
            return self._tensor(results)
        return type(results)(it and self._tensor(it) for it in results)

    def _tensor(self, result: Result) -> Tensor:
        tensor, position = _without_memory(self.graph.nodes[result.position]), result.position
        key, positions, pending = id(tensor), self.positions, self._pending

        def forget(_: weakref.ref) -> None:
            del positions[key], pending[position]

        positions[key], pending[position] = position, weakref.ref(tensor, forget)
        return tensor


def _writes(name: str, options: dict) -> bool:
    return name in _WRITE or name[-1] == "_" != name[-2] or options.get("out") is not None


def _is_costly(name: str, arguments: tuple, options: dict) -> bool:
    """All but light work on vectors, as in a head or a gate."""
    on_maps = any(prod(it.shape[2:]) > 1 for it in tensors_in((arguments, options)))
    return on_maps or name in _HEAVY or "matmul" in name


def _without_memory(node: Node) -> Tensor:
    tensor = _blank(node.shape).detach()
    tensor.stop_gradient = not node.needs_gradient
    return tensor


@lru_cache(256)
def _blank(shape: tuple[int, ...]) -> Tensor:
    """Paddle 3.3's constructor is slow, and leaks a list at each call."""
    return Tensor(core.VarDesc.VarType.FP32, shape, "", _DENSE, False)


def _parts(graph: Graph, held: dict[int, Tensor]) -> Iterator[tuple[Graph, list[Tensor]]]:
    """The graph in parts that run one after the other, each with the tensors that it fills.

    A part ends at a tensor that someone holds, if later nodes read it: it may be asked for its
    gradient, so Paddle's autograd has to pass through it.
    """
    nodes, last_reader = (
        graph.nodes,
        {it: i for i, node in enumerate(graph.nodes) for it in node.inputs},
    )
    cuts = sorted(it + 1 for it in held if it in last_reader and nodes[it].needs_gradient)
    if not cuts:
        if last_reader:
            yield Graph(nodes, graph.values, sorted(held)), [held[it] for it in sorted(held)]
        return
    values = dict(graph.values)
    for start, stop in pairwise([0, *cuts, len(nodes)]):
        own = [it for it in range(start, stop) if nodes[it].inputs]
        outer = sorted({it for position in own for it in nodes[position].inputs}.difference(own))
        new = {old: position for position, old in enumerate(outer + own)}
        outputs = [it for it in own if it in held or last_reader.get(it, 0) >= stop]
        part = Graph(
            values={new[it]: values[it] for it in outer}, outputs=[new[it] for it in outputs]
        )
        for node in (nodes[it] for it in outer):
            as_input = Node("input", (), node.shape, (), node.needs_gradient)
            part.nodes.append(as_input if node.inputs else node)
        for node in (nodes[it] for it in own):
            part.nodes.append(node._replace(inputs=tuple(new[it] for it in node.inputs)))
        values |= {it: held[it] if it in held else _without_memory(nodes[it]) for it in outputs}
        if own:
            yield part, [values[it] for it in outputs]
