"""Writing an ONNX model.

The layers of `ppcomo.arch` are written directly, with any Paddle and any Python. A model that has
other or edited layers goes through paddle2onnx, which needs Paddle 3 and a Python before 3.13.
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
from paddle import Tensor, nn

from ppcomo.arch import layers
from ppcomo.arch.como import COMO
from ppcomo.arch.edits import why_hooked, why_unknown
from ppcomo.deploy.paddle_format import write_paddle
from ppcomo.deploy.runtimes import require_extra
from ppcomo.utils.errors import UserError
from ppcomo.utils.version import __version__

log = logging.getLogger(__name__)

OPSET = 13
_PADDLE2ONNX = f"""
import sys, paddle2onnx
paddle2onnx.export(*sys.argv[1:], opset_version={OPSET}, optimize_tool=None)
"""
_DOUBLE_SETTINGS = re.compile(rb'a_f64(","D":[^}]*},"N":"(?:negative_slope|beta|threshold)")')


class _ForeignLayer(Exception):
    """Its message says why the layer can't be written directly."""


def to_onnx(model: nn.Layer, image_shape: tuple[int, ...], class_num: int) -> onnx.ModelProto:
    """The model, whose batch norms are folded, with a free batch size and a softmax at its end."""
    graph = _Graph()
    try:
        logits = graph.layer(model, "x")
    except _ForeignLayer as cause:
        log.info("Converting with paddle2onnx, because %s", cause)
        try:
            return _convert(model, image_shape)
        except UserError as error:
            raise UserError(f"{cause}, so ONNX is written by paddle2onnx: {error}") from None
    graph.nodes.append(helper.make_node("Softmax", [logits], ["probabilities"], axis=1))
    inputs, outputs = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", *shape])]
        for name, shape in [("x", image_shape), ("probabilities", [class_num])]
    )
    return helper.make_model_gen_version(
        helper.make_graph(graph.nodes, "classifier", inputs, outputs, graph.weights),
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


class _Graph:
    """Each method adds nodes, and returns the name of their result."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []

    def node(self, kind: str, *inputs: str | Tensor | np.ndarray, **attributes: Any) -> str:
        names = [it if isinstance(it, str) else self.weight(it) for it in inputs]
        name = f"{kind.lower()}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, names, [name], name, **attributes))
        return name

    def weight(self, values: Tensor | np.ndarray) -> str:
        name = f"weight_{len(self.weights)}"
        self.weights.append(numpy_helper.from_array(np.asarray(values), name))
        return name

    def layer(self, it: nn.Layer, x: str) -> str:
        if reason := why_hooked(it) or why_unknown(it):
            raise _ForeignLayer(reason)
        kind = type(it)
        if kind is nn.Sequential:
            for index in range(len(it)):
                x = self.layer(it[index], x)
            return x
        if kind is layers.ConvNormAct:
            return self.relu(self.conv(it.conv, x), it.relu)
        if kind is COMO:
            return self.relu(self.maximum(it, self.conv(it.conv, x)), it.relu)
        if kind is layers.Block:
            shortcut, body = self.layer(it.shortcut, x), self.layer(it.body, x)
            return self.relu(self.node("Add", body, shortcut), it.relu)
        if kind is layers.Concat:
            return self.node("Concat", *(self.layer(branch, x) for branch in it.branches), axis=1)
        if kind is layers.NormAct:
            return self.relu(self.norm(it.bn, x), it.relu)
        if kind is layers.SqueezeExcite:
            hidden = self.relu(self.linear(it.squeeze, self.means(x)), it.relu)
            gates = self.node("Sigmoid", self.linear(it.excite, hidden))
            return self.node("Mul", x, self.node("Unsqueeze", gates, np.array([2, 3], np.int64)))
        if kind is layers.ClassifierHead:
            _require(it.pool, output_size=np.all(np.equal(it.pool._output_size, 1)))
            return self.linear(it.fc, self.layer(it.dropout, self.means(x)))
        if kind in (nn.MaxPool2D, nn.AvgPool2D):
            return self.pool(it, x)
        if kind is nn.ReLU:
            return self.relu(x)
        if kind is nn.Identity:
            return x
        if kind is nn.Dropout:
            _require(it, mode=it.mode == "upscale_in_train")
            return x
        raise _ForeignLayer(f"a {kind.__name__} is outside ppcomo's layers")

    def relu(self, x: str, wanted: bool = True) -> str:
        return self.node("Relu", x) if wanted else x

    def means(self, x: str) -> str:
        return self.node("Flatten", self.node("GlobalAveragePool", x))

    def linear(self, it: nn.Linear, x: str) -> str:
        return self.node("Gemm", x, *_weight_and_bias(it))

    def norm(self, it: nn.BatchNorm2D, x: str) -> str:
        _require(it, weight=it.weight is not None, bias=it.bias is not None)
        numbers = it.weight, it.bias, it._mean, it._variance
        return self.node("BatchNormalization", x, *numbers, epsilon=it._epsilon)

    def conv(self, it: nn.Conv2D, x: str) -> str:
        _require(it, padding_mode=it._padding_mode == "zeros", dilation=max(it._dilation) == 1)
        window = _window(it, it._kernel_size, it._stride, it._padding)
        return self.node("Conv", x, *_weight_and_bias(it), group=it._groups, **window)

    def pool(self, it: nn.Layer, x: str) -> str:
        _require(it, divisor=not getattr(it, "divisor", None))
        window = _window(it, it.ksize, it.stride or it.ksize, it.padding)
        window["ceil_mode"] = int(it.ceil_mode)
        if isinstance(it, nn.MaxPool2D):
            return self.node("MaxPool", x, **window)
        return self.node("AveragePool", x, count_include_pad=int(not it.exclusive), **window)

    def maximum(self, it: COMO, wide: str) -> str:
        if it.splits == 1:
            return wide
        if it.groups > 1:
            channels = np.arange(it.splits * it.out_channels, dtype=np.int64)
            by_split = channels.reshape(it.groups, it.splits, -1).swapaxes(0, 1)
            splits = [self.node("Gather", wide, part.ravel(), axis=1) for part in by_split]
        else:
            splits = [f"{wide}_split_{index}" for index in range(it.splits)]
            self.nodes.append(helper.make_node("Split", [wide], splits, f"{wide}_split", axis=1))
        return self.node("Max", *splits)


def _weight_and_bias(layer: nn.Conv2D | nn.Linear) -> list[Tensor]:
    return [layer.weight] if layer.bias is None else [layer.weight, layer.bias]


def _require(layer: nn.Layer, **usual: Any) -> None:
    for setting, is_usual in usual.items():
        if not is_usual:
            raise _ForeignLayer(f"a {type(layer).__name__} has an unusual {setting}")


def _window(layer: nn.Layer, size: Any, stride: Any, padding: Any) -> dict[str, Any]:
    _require(layer, padding=not isinstance(padding, str) and np.size(padding) <= 2)
    size, stride, padding = (np.broadcast_to(it, 2).tolist() for it in (size, stride, padding))
    return {"kernel_shape": size, "strides": stride, "pads": padding * 2}
