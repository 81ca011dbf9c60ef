"""Writing an ONNX model.

A traced graph is written directly, with any Paddle and any Python. One that has an unknown
operation goes through paddle2onnx, which needs Paddle 3 and a Python before 3.13.
"""

import logging
import re
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from paddle import nn

from ppcomo.deploy.paddle_format import write_paddle
from ppcomo.deploy.runtimes import require_extra
from ppcomo.graph.nodes import Shape, Window
from ppcomo.graph.recording import Unsupported
from ppcomo.graph.tracing import Trace, trace_any_batch
from ppcomo.utils.errors import UserError
from ppcomo.utils.version import __version__

log = logging.getLogger(__name__)

OPSET = 13
_PADDLE2ONNX = f"""
import sys, paddle2onnx
paddle2onnx.export(*sys.argv[1:], opset_version={OPSET}, optimize_tool=None)
"""
_DOUBLE_SETTINGS = re.compile(rb'a_f64(","D":[^}]*},"N":"(?:negative_slope|beta|threshold)")')
_ONE_TO_ONE = {
    **{op: op.title() for op in ("relu", "sigmoid", "tanh", "exp", "log", "sqrt", "abs")},
    **{
        op: op[:3].title() for op in ("add", "subtract", "multiply", "divide", "maximum", "minimum")
    },
    "global_avg_pool": "GlobalAveragePool",
    "matmul": "Gemm",
}


def to_onnx(model: nn.Layer, image_shape: Shape, class_num: int) -> onnx.ModelProto:
    """The model, with a free batch size and a softmax at its end."""
    try:
        graph = trace_any_batch(model, image_shape)
        if [graph.nodes[it].shape for it in graph.outputs] != [(-1, class_num)]:
            raise Unsupported(f"the model's output is not {class_num} logits for each image")
        writer = _Writer(graph)
    except Unsupported as cause:
        log.info("Converting with paddle2onnx, because %s", cause)
        try:
            return _convert(model, image_shape)
        except UserError as error:
            raise UserError(f"{cause}, so ONNX is written by paddle2onnx: {error}") from None
    softmax = helper.make_node("Softmax", [writer.name(*graph.outputs)], ["probabilities"], axis=1)
    inputs, outputs = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", *shape])]
        for name, shape in [("x", image_shape), ("probabilities", [class_num])]
    )
    nodes = [*writer.nodes.values(), softmax]
    return helper.make_model_gen_version(
        helper.make_graph(nodes, "classifier", inputs, outputs, writer.weights),
        opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name="ppcomo",
        producer_version=__version__,
    )


def _convert(model: nn.Layer, image_shape: tuple[int, ...]) -> onnx.ModelProto:
    """In a process of its own, because paddle2onnx aborts on an operator that it lacks."""
    require_extra("paddle2onnx")
    with TemporaryDirectory() as scratch:
        files = [*write_paddle(model, image_shape, Path(scratch)), Path(scratch, "model.onnx")]
        # Paddle 3.3 writes these as doubles, which paddle2onnx reads as garbage.
        files[0].write_bytes(_DOUBLE_SETTINGS.sub(rb"a_f32\1", files[0].read_bytes()))
        command = [sys.executable, "-c", _PADDLE2ONNX, *map(str, files)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode or not files[-1].exists():
            said = done.stderr.strip().rpartition("\n")[2]
            raise UserError(f"paddle2onnx cannot convert the model; try --format paddle. {said}")
        return onnx.load(files[-1])


class _Writer:
    """Its methods add nodes or weights, and return the name of the result."""

    def __init__(self, graph: Trace) -> None:
        self.graph, self.readers = graph, graph.readers()
        self.nodes: dict[str, onnx.NodeProto] = {}
        self.weights: list[onnx.TensorProto] = []
        self.names = {0: "x"}
        for position, node in enumerate(graph.nodes):
            if node.inputs:
                self.names[position] = self.operation(position)

    def name(self, operand: int | str | float | np.ndarray) -> str:
        """An `int` is a position in the graph."""
        if isinstance(operand, int):
            if operand not in self.names:
                self.names[operand] = self.name(self.value(operand))
            return self.names[operand]
        if isinstance(operand, str):
            return operand
        array = np.array(operand, np.float32) if isinstance(operand, float) else operand
        self.weights.append(numpy_helper.from_array(array, f"weight_{len(self.weights)}"))
        return self.weights[-1].name

    def value(self, position: int) -> np.ndarray:
        return np.asarray(self.graph.values[position], np.float32)

    def node(self, kind: str, *operands: Any, **attributes: Any) -> str:
        name, inputs = f"{kind.lower()}_{len(self.nodes)}", list(map(self.name, operands))
        self.nodes[name] = helper.make_node(kind, inputs, [name], name, **attributes)
        return name

    def operation(self, position: int) -> str:
        op, inputs, shape, settings, _ = self.graph.nodes[position]
        node, (x, *rest) = self.node, inputs
        are_numbers = all(self.graph.nodes[it].op == "number" for it in rest)
        match op, *settings:
            case ["add"] if self.takes_as_bias(*inputs):
                self.nodes[self.names[x]].input.append(self.name(self.value(*rest).ravel()))
                return self.names[x]
            case [_] if op in _ONE_TO_ONE:
                return node(_ONE_TO_ONE[op], *inputs)
            case ["identity" | "detach"]:
                return self.name(x)
            case ["conv", Window() as window, groups]:
                return node("Conv", *inputs, group=groups, dilations=window.dilation, **_of(window))
            case ["batch_norm", False]:
                mean, variance, *affine, epsilon, _ = rest
                gain, shift = (
                    it if self.graph.nodes[it].shape else self.value(it).repeat(shape[1])
                    for it in affine
                )
                numbers = x, gain, shift, mean, variance
                return node("BatchNormalization", *numbers, epsilon=self.graph.values[epsilon])
            case ["max_pool", Window() as window, _]:
                return node("MaxPool", x, ceil_mode=int(window.ceil_mode), **_of(window))
            case ["avg_pool", Window() as window, False]:
                return node("AveragePool", x, ceil_mode=int(window.ceil_mode), **_of(window))
            case ["avg_pool", Window() as window, True]:
                # Paddle counts no more padding after the map than before it; runtimes differ.
                counted = np.minimum(window.padding, window.padding_after)
                padded = node("Pad", x, np.array([0, 0, *window.padding, 0, 0, *counted], np.int64))
                beyond = tuple((window.padding_after - counted).tolist())
                options = _of(window._replace(padding=(0, 0), padding_after=beyond))
                return node("AveragePool", padded, ceil_mode=int(window.ceil_mode), **options)
            case ["reshape"]:
                return node("Reshape", x, np.array(shape, np.int64))
            case ["transpose", order]:
                return node("Transpose", x, perm=order)
            case ["slice", axis, start, stop]:
                return node("Slice", x, *np.array([[start], [stop], [axis]], np.int64))
            case ["concat", axis]:
                return node("Concat", *inputs, axis=axis)
            case ["hardswish"]:
                return node("Mul", x, node("HardSigmoid", x, alpha=1 / 6, beta=0.5))
            case ["swish"]:
                return node("Mul", x, node("Sigmoid", x))
            case ["gelu"]:
                twice = node("Mul", x, node("Add", node("Erf", node("Div", x, 2**0.5)), 1.0))
                return node("Mul", twice, 0.5)
            case ["clip" | "hardtanh"] if are_numbers:
                return node("Clip", *inputs)
            case ["clip"]:
                return node("Min", node("Max", x, rest[0]), rest[1])
            case ["leaky_relu"]:
                return node("LeakyRelu", x, alpha=self.graph.values[rest[0]])
            case ["prelu"]:
                return node("PRelu", *inputs)
        raise Unsupported(f"ppcomo has no ONNX form for this {op}")

    def takes_as_bias(self, x: int, term: int) -> bool:
        """Runtimes, and their quantisers, look for a bias inside the node that it belongs to."""
        op, _, shape, *_ = self.graph.nodes[x]
        if op not in ("conv", "matmul") or len(self.readers[x]) > 1:
            return False
        one_a_channel = (1, shape[1], 1, 1) if op == "conv" else shape[1:]
        return term in self.graph.values and self.graph.nodes[term].shape == one_a_channel


def _of(window: Window) -> dict[str, Shape]:
    pads = window.padding + window.padding_after
    return {"kernel_shape": window.kernel, "strides": window.stride, "pads": pads}
