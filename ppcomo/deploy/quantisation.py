"""int8: each convolution's weights and input are rounded to bytes, in ONNX's QDQ form.

Weights get a scale for each filter, which also suits COMO's unlike splits. What lies between two
convolutions stays in floating point, so that a runtime can fuse it into the one before.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ppcomo.deploy.runtimes import openvino
from ppcomo.utils.errors import UserError

_LARGEST_WEIGHT = 64
"""A processor without VNNI adds two products in 16 bits, which larger weights would overflow."""
_SAMPLE_PER_IMAGE = 512
_CLIPS = np.linspace(0.2, 1, 17)
"""The shares of a tensor's largest value that are tried as its range."""


@dataclass
class _Activation:
    """What calibration has seen of one tensor."""

    largest: float = 0.0
    signed: bool = False
    samples: list[np.ndarray] = field(default_factory=list)

    def see(self, values: np.ndarray, random: np.random.Generator) -> None:
        low, high = float(values.min()), float(values.max())
        self.largest, self.signed = max(self.largest, high, -low), self.signed or low < 0
        chosen = random.integers(values.size, size=_SAMPLE_PER_IMAGE * len(values))
        self.samples.append(np.abs(values.reshape(-1)[chosen]))

    def scale_and_zero(self) -> tuple[np.ndarray, np.ndarray]:
        """The step with the least squared error: clipping rare values makes the rest finer."""
        zero = np.zeros((), np.int8 if self.signed else np.uint8)
        top, values = np.iinfo(zero.dtype).max, np.concatenate(self.samples)
        steps = (_CLIPS * (self.largest or 1) / top).astype(np.float32)

        def error(step: np.float32) -> float:
            return float(np.square(np.minimum(np.rint(values / step), top) * step - values).sum())

        return np.asarray(min(steps, key=error)), zero


def quantise(path: Path, batches: Iterable[np.ndarray]) -> None:
    """Rewrite an ONNX file in int8, with ranges that suit the given batches of images."""
    model = onnx.load(path)
    graph = model.graph
    _constants_to_weights(graph)
    weights = {tensor.name: tensor for tensor in graph.initializer}
    convs = [node for node in graph.node if node.op_type == "Conv" and node.input[1] in weights]
    if not convs:
        raise UserError("int8 is for convolutions, and the model has none")
    seen = _calibrate(model, list(dict.fromkeys(conv.input[0] for conv in convs)), batches)
    ranges = {name: activation.scale_and_zero() for name, activation in seen.items()}
    for node in graph.node:
        # Rounding commutes with max pooling, which is faster on bytes.
        if node.op_type == "MaxPool" and node.output[0] in ranges:
            ranges.setdefault(node.input[0], ranges[node.output[0]])
    ranges |= {name: _round_filters(weights[name]) for name in {conv.input[1] for conv in convs}}

    nodes, waiting = [], dict(ranges)
    for node in graph.node:
        for index, name in enumerate(node.input):
            if name in waiting:
                nodes += _qdq_nodes(graph, name, *waiting.pop(name))
            if name in ranges:
                node.input[index] = f"{name}.rounded"
        nodes.append(node)
    graph.ClearField("node")
    graph.node.extend(nodes)
    onnx.save(model, path)


def _constants_to_weights(graph: onnx.GraphProto) -> None:
    """paddle2onnx writes weights as nodes."""
    for index, node in reversed(list(enumerate(graph.node))):
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            graph.initializer.append(node.attribute[0].t)
            graph.initializer[-1].name = node.output[0]
            del graph.node[index]


def _calibrate(
    model: onnx.ModelProto, names: list[str], batches: Iterable[np.ndarray]
) -> dict[str, _Activation]:
    probe = onnx.ModelProto()
    probe.CopyFrom(model)
    probe.graph.ClearField("output")
    for name in names:
        probe.graph.node.append(helper.make_node("Identity", [name], [f"{name}.seen"]))
        probe.graph.output.append(helper.make_empty_tensor_value_info(f"{name}.seen"))
    core = openvino().Core()
    settings = {"INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": False}
    run = core.compile_model(core.read_model(probe.SerializeToString()), "CPU", settings)
    seen, random = {name: _Activation() for name in names}, np.random.default_rng(0)
    for images in batches:
        outputs = run(np.ascontiguousarray(images), share_outputs=True).to_tuple()
        for name, values in zip(names, outputs, strict=True):
            seen[name].see(values, random)
    return seen


def _round_filters(tensor: onnx.TensorProto) -> tuple[np.ndarray, np.ndarray]:
    """Turn a convolution's weights into bytes, and return each filter's scale and zero."""
    filters = numpy_helper.to_array(tensor)
    largest = np.abs(filters).max(axis=(1, 2, 3), keepdims=True)
    scales = np.maximum(largest / _LARGEST_WEIGHT, 1e-12).astype(np.float32)
    tensor.CopyFrom(numpy_helper.from_array(np.rint(filters / scales).astype(np.int8), tensor.name))
    return scales.ravel(), np.zeros(len(filters), np.int8)


def _qdq_nodes(
    graph: onnx.GraphProto, name: str, scale: np.ndarray, zero: np.ndarray
) -> list[onnx.NodeProto]:
    steps = [f"{name}.scale", f"{name}.zero"]
    graph.initializer.extend(map(numpy_helper.from_array, (scale, zero), steps))
    if scale.ndim:  # Filters, which are bytes already.
        return [helper.make_node("DequantizeLinear", [name, *steps], [f"{name}.rounded"], axis=0)]
    return [
        helper.make_node("QuantizeLinear", [name, *steps], [f"{name}.bytes"]),
        helper.make_node("DequantizeLinear", [f"{name}.bytes", *steps], [f"{name}.rounded"]),
    ]
