"""From a graph to a plan: the kernel calls of its forward and its backward pass."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

import numpy as np

from ppcomo.graph.nodes import ELEMENTWISE, Graph, Node
from ppcomo.graph.operations import require
from ppcomo.onednn import elementwise, folding, layout, normalisation, operations
from ppcomo.onednn.buffer import Buffer, Slot
from ppcomo.onednn.convolution import Convolution
from ppcomo.onednn.formula import Formula, Shape, stored
from ppcomo.onednn.fusion import Fuser, dense, store
from ppcomo.onednn.library import threads
from ppcomo.onednn.methods import fastest
from ppcomo.onednn.schedule import Schedule, Sequence
from ppcomo.onednn.tape import Map, Tape

LARGEST_POOL = 15
"""A byte has to say which pixel of a window won."""


@dataclass
class Plan:
    """The slots are memory that a run brings. The keys are positions in the graph."""

    forward: Sequence = field(init=False)
    backward: Sequence = field(init=False)
    size: int = 0
    numbers: Slot = field(init=False)
    """The graph's numbers, in order."""
    inputs: dict[int, Slot] = field(default_factory=dict)
    outputs: dict[int, Slot] = field(default_factory=dict)
    output_gradients: dict[int, Slot] = field(default_factory=dict)
    input_gradients: dict[int, Slot] = field(default_factory=dict)
    folds: list[tuple[folding.Chain, Convolution, Slot, Slot]] = field(default_factory=list)
    """With the slots for the packed weights and the bias."""


def nhwc(shape: Shape, rank: int | None = None) -> Shape:
    """A tensor's shape as a map's: all between its first axis and its last two are channels."""
    batch, *rest = (1,) * ((rank or len(shape)) - len(shape)) + shape
    *channels, height, width = (*rest, 1, 1)[: max(3, len(rest))]
    return batch, height, width, prod(channels)


def check(nodes: list[Node], node: Node) -> None:
    """Raises `Unsupported` unless `lower` has a way for `node`."""
    rank, settings = len(node.shape), node.settings
    require(rank > 1 and min(node.shape) > 0, "shape")
    if node.op in ELEMENTWISE:
        whole = nhwc(node.shape)
        for operand in (nodes[it] for it in node.inputs):
            if operand.shape and operand.shape != node.shape:
                shape = nhwc(operand.shape, rank)
                fits = shape[:3] in (whole[:3], (whole[0], 1, 1), (1, 1, 1))
                one_channel = shape[3] == 1 and (prod(shape) == 1 or not operand.needs_gradient)
                require(fits and (shape[3] == whole[3] or one_channel), "broadcast")
    elif node.op == "concat":
        require(settings[0] == 1, "axis")
    elif node.op == "slice":
        require(0 < settings[0] < (4 if rank == 4 else max(2, rank - 2)), "axis")
    elif node.op == "transpose":
        order = settings[0]
        require(rank > 4 and (order[0], *order[-2:]) == (0, rank - 2, rank - 1), "order of axes")
    elif node.op in ("max_pool", "avg_pool"):
        window, counts_padding = settings
        require(max(window.kernel + window.stride) <= LARGEST_POOL, "window")
        require(not counts_padding or window.padding == window.padding_after, "padding")
    elif node.op == "batch_norm":
        require(rank < 5 and not any(nodes[it].inputs for it in node.inputs[1:]), "form")


def lower(graph: Graph, dtype: str) -> Plan:
    lowering = _Lowering(graph, dtype)
    plan, schedule = lowering.plan, lowering.schedule
    with schedule.writing():
        lowering.forward()
        forward_calls = len(schedule.calls)
        schedule.open.clear()
        lowering.backward()
    plan.forward, plan.backward, plan.size = schedule.finish(forward_calls)
    return plan


class _Lowering:
    def __init__(self, graph: Graph, dtype: str) -> None:
        self.graph, self.readers = graph, graph.readers()
        self.plan, self.schedule, self.tape = Plan(), Fuser(dtype), Tape()
        self.maps: dict[int, Map] = {}
        """Each node's value, in whatever shape it was last given: a reshape costs nothing yet."""
        self._reshaped: dict[tuple[Map, Shape], Map] = {}

    def forward(self) -> None:
        nodes, plan = self.graph.nodes, self.plan
        numbers = [position for position, node in enumerate(nodes) if node.op == "number"]
        table = Buffer.empty(layout.flat(len(numbers) + 1))
        plan.numbers = self.schedule.brought(table)
        for column, position in enumerate(numbers):
            self.maps[position] = Map(stored(table).columns(column, column + 1))
        for position, node in enumerate(nodes):
            if position not in self.maps:
                self.maps[position] = self.run(position, node)
            self._settle(position, self.maps[position].data)
        for position in self.graph.outputs:
            value = self.maps[position].data
            known = {*self.schedule.last, *self.schedule.outside}
            flat = layout.reshaped(value, layout.flat(prod(value.shape)))
            is_shared = flat.sources() <= known | value.sources()  # The caller may write to it.
            plan.outputs[position] = self._export(flat, is_shared)

    def backward(self) -> None:
        nodes, plan = self.graph.nodes, self.plan
        for position in (it for it in self.graph.outputs if nodes[it].needs_gradient):
            dy, y = Buffer.empty(layout.flat(prod(nodes[position].shape))), self.maps[position]
            plan.output_gradients[position] = self.schedule.brought(dy)
            y.add_gradient(layout.reshaped(stored(dy), y.data.shape))
        self.tape.backward()
        for position in plan.inputs:
            if gradient := self.maps[position].gradient:
                plan.input_gradients[position] = self._export(gradient, is_shared=False)

    def run(self, position: int, node: Node) -> Map:
        tape, shape = self.tape, nhwc(node.shape) if len(node.shape) > 1 else ()
        match node.op, node.settings:
            case "input", settings:
                return self._input(position, node, is_nhwc=bool(settings))
            case (("identity" | "detach" | "reshape"), _):
                return self._read(node, 0, self.maps[node.inputs[0]].data.shape)
            case "conv", _:
                return self._conv(position, node)
            case "batch_norm", (from_batch,):
                x, *parameters = (self._read(node, i) for i in range(len(node.inputs)))
                return normalisation.batch_norm(tape, x, *parameters, from_batch=from_batch)
            case (("max_pool" | "avg_pool"), (window, counts_padding)):
                average = node.op == "avg_pool"
                return operations.pool(tape, self._read(node, 0), window, average, counts_padding)
            case "global_avg_pool", _:
                return operations.channel_means(tape, self._read(node, 0))
            case "matmul", _:
                return operations.multiply(tape, self._read(node, 0), self._weight(node), shape[3])
            case "concat", _:
                parts = [self._read(node, i) for i in range(len(node.inputs))]
                return layout.concatenate(tape, parts)
            case "slice", (axis, start, _) if len(node.shape) == 4 and axis > 1:
                return layout.crop(tape, self._read(node, 0), shape, axis - 1, start)
            case "slice", (axis, start, stop):
                return self._rearrange(node, lambda it: it.take(range(start, stop), axis))
            case "transpose", (order,):
                return self._rearrange(node, lambda it: it.transpose(order[: it.ndim]))
            case op, _:
                rank, nodes = len(node.shape), self.graph.nodes
                shapes = (nhwc(nodes[it].shape, rank) for it in node.inputs)
                return elementwise.apply(
                    tape, op, *(self._read(node, *it) for it in enumerate(shapes))
                )

    def _settle(self, position: int, value: Formula) -> None:
        """A value is computed again wherever it is read, unless that reads more than storing it."""
        nodes, readers = self.graph.nodes, self.readers[position]
        ops = {nodes[it].op for it in readers if it >= 0} - ELEMENTWISE - {"reshape", "concat"}
        if value.op == "join":
            if len(readers) > 1 and ops != {"slice"}:
                store(value)
        elif (len(readers) > 1 or ops) and not value.place:
            maps = [it for it in value.walk() if it.place and it.shape == value.shape]
            value.keep |= (
                len({(it.place.array.owner, it.place.offset) for it in maps if it.place}) > 1
            )

    def _read(self, node: Node, index: int, shape: Shape | None = None) -> Map:
        """An input of `node`, as a map of `shape`; by default, of its shape in the graph."""
        source = node.inputs[index]
        x = self.maps[source]
        key = (
            x,
            shape
            or nhwc(self.graph.nodes[source].shape, max(2, len(self.graph.nodes[source].shape))),
        )
        if key not in self._reshaped:
            self._reshaped[key] = layout.reshape(self.tape, *key)
        return self._reshaped[key] if node.needs_gradient else Map(self._reshaped[key].data)

    def _weight(self, node: Node) -> Map:
        return self._read(node, 1, layout.flat(prod(self.graph.nodes[node.inputs[1]].shape)))

    def _input(self, position: int, node: Node, is_nhwc: bool) -> Map:
        buffer = Buffer.empty(nhwc(node.shape) if is_nhwc else layout.flat(prod(node.shape)))
        self.plan.inputs[position] = self.schedule.brought(buffer)
        data = stored(buffer)
        if is_nhwc:  # The caller may use its memory again before the backward pass.
            store(data := data.copy())
        return Map(data, node.needs_gradient)

    def _conv(self, position: int, node: Node) -> Map:
        x, (window, groups) = self._read(node, 0), node.settings
        geometry = window.stride, window.padding, groups
        weight_shape = self.graph.nodes[node.inputs[1]].shape
        conv = Convolution(x.data.shape, weight_shape, self.schedule.dtype, *geometry)
        uneven = window.padding_after if window.padding_after != window.padding else None
        conv = replace(conv, dilation=window.dilation, padding_after=uneven)
        chain = folding.chain_from(self.graph, self.readers, position, self.maps)
        if not chain or operations.method_for(conv) is not operations.on_stored_maps:
            return operations.convolve(self.tape, x, self._weight(node), conv)

        conv = fastest(replace(conv, epilogue=chain.epilogue), threads())
        with Schedule().writing():  # Just to learn the type of the packed weights.
            packed = conv.pack(Buffer.empty(weight_shape))
        bias, residual = Buffer.empty(weight_shape[:1]), None
        if chain.residual is not None:
            residual = dense(
                layout.reshaped(self.maps[chain.residual].data, conv.output_shape), conv.dtype
            )
        slots = self.schedule.brought(packed), self.schedule.brought(bias)
        self.plan.folds.append((chain, conv, *slots))
        y = Map(stored(conv.forward(dense(x.data, conv.dtype), packed, bias, residual)))
        self.maps |= dict.fromkeys(chain.nodes, y)
        return y

    def _rearrange(self, node: Node, move: Callable[..., Any]) -> Map:
        """Whole maps change places. Often within each image, whatever the batch axis says."""
        source = self.graph.nodes[node.inputs[0]].shape
        leading, usual = source[: max(2, len(source) - 2)], nhwc(source)
        moved = move(np.arange(prod(leading)).reshape(leading)).ravel()
        for shape in (self.maps[node.inputs[0]].data.shape, usual):
            batch, *size, width = shape
            if tuple(size) == usual[1:3] and moved.size % batch == 0:
                channels = moved.reshape(batch, -1) - width * np.arange(batch)[:, None]
                if (channels == channels[0]).all():
                    break
        return layout.take(self.tape, self._read(node, 0, shape), channels[0].tolist())

    def _export(self, value: Formula, is_shared: bool) -> Slot:
        buffer = dense(value, "float32")
        if is_shared or buffer.owner in self.schedule.outside:
            buffer = dense(stored(buffer).copy(), "float32")
        return self.schedule.brought(buffer)
