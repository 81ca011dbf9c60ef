"""Runs a graph's plan, and joins it to Paddle's autograd as one operation."""

import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.autograd import PyLayer

from ppcomo.graph.nodes import Graph
from ppcomo.onednn import folding
from ppcomo.onednn.buffer import Buffer, Slot
from ppcomo.onednn.library import threads
from ppcomo.onednn.lowering import Plan, lower
from ppcomo.onednn.schedule import Arenas, is_shown

CACHED_NODES = 2**13
"""Plans are dropped, the oldest first, when their graphs have more nodes than this in all."""

_CPU = paddle.CPUPlace()
_TAKES_LISTS = (int(paddle.version.major), int(paddle.version.minor)) >= (3, 3)
"""In Paddle 2.6, a list among a PyLayer's inputs gets the wrong gradients."""


class Executor:
    def __init__(self, dtype: str) -> None:
        self.dtype = dtype
        self.folded: dict[tuple, folding.Folded] = {}
        self._folded_before: dict[tuple, folding.Folded] = {}
        self._plans: dict[tuple, Plan] = {}
        self._arenas = Arenas()

    @contextmanager
    def one_call(self) -> Iterator[None]:
        """Folded weights that a whole call of the model has not used are freed."""
        self._folded_before, self.folded = self.folded, {}
        yield
        self._folded_before = {}

    def run(self, graph: Graph, outputs: list[Tensor]) -> None:
        plan = self._plan(graph)
        memory, arena = self._memory(graph, plan), self._arenas.take(plan.size)
        results = [_new(graph, it, plan.outputs[it], memory) for it in graph.outputs]
        plan.forward.run(arena, memory)
        for result, output in zip(results, outputs, strict=True):
            result._share_underline_tensor_to(output)
        if not plan.input_gradients:
            self._arenas.give_back(arena)
            return

        backward = _Backward(graph, plan, arena, memory)
        backward.release = weakref.finalize(backward, self._arenas.give_back, arena)
        pairs = zip(graph.outputs, outputs, strict=True)
        learning = [tensor for it, tensor in pairs if it in plan.output_gradients]
        inputs = [graph.values[it] for it in plan.input_gradients]
        with paddle.set_grad_enabled(True):
            given = [[_Anchor.apply(*inputs), *inputs]] if _TAKES_LISTS else inputs
            _Node.apply(backward, lambda: tuple(learning), *given)
        for tensor in learning:
            tensor.register_hook(partial(_refuse_a_second_pass, backward.release))

    def _plan(self, graph: Graph) -> Plan:
        key = tuple(graph.nodes), tuple(graph.outputs), threads()
        if not (plan := self._plans.pop(key, None)):
            while self._plans and sum(len(it[0]) for it in self._plans) > CACHED_NODES:
                del self._plans[next(iter(self._plans))]
            plan = lower(graph, self.dtype)
            if is_shown("graph"):
                calls = (
                    " ".join(it[0] for it in part.runs) for part in (plan.forward, plan.backward)
                )
                print(
                    graph,
                    *map("{}: {}".format, ("forward", "backward"), calls),
                    sep="\n",
                    file=sys.stderr,
                )
        self._plans[key] = plan
        return plan

    def _memory(self, graph: Graph, plan: Plan) -> dict[Slot, Buffer]:
        values = graph.values
        numbers = [it for it in values.values() if type(it) is float]
        with np.errstate(all="ignore"):
            memory = {plan.numbers: Buffer.of_array(np.array([*numbers, 0]))}
            for chain, conv, packed, bias in plan.folds:
                key = id(values[chain.weight]), conv
                self.folded[key] = folding.folded(
                    chain, conv, values, self._folded_before.pop(key, None)
                )
                _, memory[packed], memory[bias] = self.folded[key]
        for position, slot in plan.inputs.items():
            value = values[position]
            is_array = isinstance(value, np.ndarray)
            memory[slot] = (
                Buffer.of_array(value.transpose(0, 2, 3, 1))
                if is_array
                else Buffer.of_tensor(value)
            )
        return memory


class _Backward:
    """A backward pass that is still to run, and the memory that it needs."""

    release: weakref.finalize

    def __init__(self, graph: Graph, plan: Plan, arena: Buffer, memory: dict[Slot, Buffer]) -> None:
        self._graph, self._plan, self._arena = Graph(graph.nodes), plan, arena
        self._memory = {slot: it for slot, it in memory.items() if slot in plan.backward.outside}
        tensors = (it.owner for it in self._memory.values() if isinstance(it.owner, Tensor))
        self._versions = [(it, it.inplace_version) for it in tensors]

    def __call__(self, gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
        graph, plan, memory, reached = self._graph, self._plan, self._memory, set()
        if any(it.inplace_version != version for it, version in self._versions):
            raise RuntimeError("a tensor that the backward pass reads has been changed in place")
        for (position, slot), gradient in zip(
            plan.output_gradients.items(), gradients, strict=True
        ):
            if gradient is None:
                gradient = paddle.zeros(graph.nodes[position].shape, "float32")
            else:
                reached.add(position)
            memory[slot] = Buffer.of_tensor(gradient)
        results = {it: _new(graph, it, slot, memory) for it, slot in plan.input_gradients.items()}
        plan.backward.run(self._arena, memory)
        memory.clear()
        self._versions.clear()
        self.release()
        if len(reached) == len(gradients):
            return tuple(results.values())
        for position, node in reversed(list(enumerate(graph.nodes))):
            if position in reached and node.needs_gradient:
                reached.update(node.inputs)
        return tuple(it if position in reached else None for position, it in results.items())


class _Node(PyLayer):
    @staticmethod
    def forward(context: Any, backward: _Backward, outputs: Callable, *_inputs: Any) -> Any:
        context.run = backward
        context.set_materialize_grads(False)
        return outputs()

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> Any:
        if paddle.is_grad_enabled():  # By `create_graph`, whose graph would leave this pass out.
            raise RuntimeError("the tuned CPU kernels have no second derivatives")
        results = context.run(gradients)
        return ([None, *results],) if _TAKES_LISTS else results


class _Anchor(PyLayer):
    """Lets `paddle.grad` ask for the gradients of only some inputs.

    It refuses a PyLayer's other gradients, without saying which those are. But of a list it checks
    just the first, and one that depends on all the others is always asked for.
    """

    @staticmethod
    def forward(context: Any, *inputs: Tensor) -> Tensor:
        context.count = len(inputs)
        return paddle._C_ops.empty([], paddle.float32, _CPU)

    @staticmethod
    def backward(context: Any, _gradient: Tensor) -> tuple[None, ...]:
        return (None,) * context.count


def _new(graph: Graph, position: int, slot: Slot, memory: dict[Slot, Buffer]) -> Tensor:
    tensor = paddle._C_ops.empty(graph.nodes[position].shape, paddle.float32, _CPU)
    memory[slot] = Buffer((), "float32", tensor.data_ptr(), tensor)
    return tensor


def _refuse_a_second_pass(release: weakref.finalize, _gradient: Tensor) -> None:
    """A hook. Paddle would crash on entering the PyLayer again."""
    if not release.alive:
        raise RuntimeError(
            "the tuned CPU kernels allow one backward pass for each forward; add up the losses"
        )
