"""Each of Paddle's operations as the graph has it: its shape, and through ONNX its values."""

from itertools import product

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.nn import functional as F

from ppcomo.deploy.exporting import difference
from ppcomo.deploy.onnx_format import to_onnx
from ppcomo.deploy.runtimes import load_runtime, onnxruntime
from ppcomo.graph.nodes import ELEMENTWISE
from ppcomo.graph.tracing import noise, trace

SHAPE = (4, 9, 12)


class Function(nn.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def weights(*shape):
    return noise(shape) / 3


def conv(filters=6, kernel=3, groups=1, **options):
    kernel = (kernel, kernel) if isinstance(kernel, int) else kernel
    weight, bias = weights(filters, 4 // groups, *kernel), weights(filters)
    return lambda x: F.conv2d(x, weight, bias, groups=groups, **options)


def batch_norm(x, *affine):
    affine = affine or (None, None)
    return F.batch_norm(x, weights(x.shape[1]), weights(x.shape[1]).exp(), *affine, epsilon=0.1)


ACTIVATIONS = "relu relu6 hardswish hardsigmoid hardtanh sigmoid swish silu tanh gelu leaky_relu"
CASES = {
    **{name: lambda x, name=name: getattr(F, name)(3 * x) for name in ACTIVATIONS.split()},
    **{
        name: lambda x, name=name: getattr(paddle, name)(x.abs() + 0.1)
        for name in ("exp", "log", "log1p", "sqrt", "assign")
    },
    **{
        name: lambda x, name=name: getattr(paddle, name)(x, weights(4, 1, 1).exp())
        for name in ("add", "subtract", "multiply", "divide", "maximum", "minimum")
    },
    **{
        f"BatchNorm with {act}": lambda x, act=act: nn.BatchNorm(4, act, use_global_stats=True)(x)
        for act in ("relu", "swish", "hard_swish", "sigmoid", "tanh")
    },
    "conv": conv(),
    "conv, strided": conv(kernel=(1, 5), stride=(2, 3), padding=(0, 2)),
    "conv, dilated": conv(dilation=2, padding=[0, 1, 2, 3], groups=2),
    "conv, same": conv(kernel=4, stride=2, padding="SAME"),
    "conv, valid": conv(padding="VALID"),
    "conv, depthwise": conv(8, groups=4, stride=2, padding=1),
    "conv, read twice": lambda x: (
        (y := F.conv2d(x, weights(4, 4, 1, 1))) * (y + weights(1, 4, 1, 1))
    ),
    "batch norm": lambda x: batch_norm(x, weights(4), weights(4)),
    "batch norm, not affine": batch_norm,
    "batch norm of vectors": lambda x: batch_norm(x.mean([2, 3])),
    "adaptive pool": lambda x: F.adaptive_avg_pool2d(x, 3),
    "global pool": lambda x: F.adaptive_avg_pool2d(x, 1),
    "mean": lambda x: x.mean([-1, -2], keepdim=True),
    "linear": lambda x: F.linear(x.mean([2, 3]), weights(4, 5), weights(5)),
    "matmul": lambda x: x.flatten(1) @ weights(432, 5),
    "numbers": lambda x: (1 - x) * 2 + 3 / (x * x + 1) - x / 4 - 1,
    "negation": lambda x: -x,
    "scale": lambda x: paddle.scale(x, 2.0, 0.5) * x,
    "add_n": lambda x: paddle.add_n([x, x.tanh(), x.abs()]),
    "clip": lambda x: x.clip(max=0.5) + x.clip(-0.2, 1),
    "prelu": lambda x: F.prelu(x, weights(4)) + F.prelu(x, weights(1)),
    "dropout": lambda x: F.dropout(x, training=False),
    "dropout, scaled": lambda x: F.dropout(x, 0.2, training=False, mode="downscale_in_infer"),
    "copies": lambda x: x.detach() + x.clone().astype("float32"),
    "reshape": lambda x: x.reshape([0, -1, 6]),
    "reshape by shape": lambda x: x.reshape([x.shape[0] * 2, 2, -1]).reshape([x.shape[0], -1]),
    "squeeze": lambda x: x.unsqueeze([1, -1]).squeeze(1),
    "transpose": lambda x: x.transpose([0, 3, 1, 2]),
    "batch last": lambda x: x.transpose([1, 2, 3, 0]).flatten(0, 2).transpose([1, 0]),
    "channel shuffle": lambda x: F.channel_shuffle(x, 2),
    "index": lambda x: x[:, 1:, :-2],
    "split and concat": lambda x: paddle.concat(paddle.split(x, [2, -1, 3], 2)[::-1], -2),
    "chunk": lambda x: paddle.maximum(*x.chunk(2, 1)),
}
for kernel, padding, ceil in product([2, 3], [0, 1, "SAME"], [False, True]):
    if (kernel, padding) != (2, 1) and (padding, ceil) != ("SAME", True):
        window = {"kernel_size": kernel, "stride": 2, "padding": padding, "ceil_mode": ceil}
        name = f"pool {kernel}, padding {padding}, ceil {ceil}"
        CASES[f"max {name}"] = nn.MaxPool2D(**window)
        CASES[f"avg {name}"] = nn.AvgPool2D(**window)
        CASES[f"inclusive avg {name}"] = nn.AvgPool2D(**window, exclusive=False)


@pytest.mark.parametrize("name", CASES)
def test_the_shape_is_paddles(name):
    images = noise((2, *SHAPE))
    graph = trace(Function(CASES[name]), images)
    assert [node for node in graph.nodes if node.op == "unknown"] == []
    assert [graph.nodes[it].shape for it in graph.outputs] == [tuple(CASES[name](images).shape)]


@pytest.mark.parametrize("name", CASES)
def test_the_values_are_paddles(name, tmp_path):
    model, images = nn.Sequential(Function(CASES[name]), nn.Flatten()), noise((5, *SHAPE))
    logits, path = model(images).numpy(), tmp_path / "inference.onnx"
    written = to_onnx(model, SHAPE, logits.shape[1])
    assert written.producer_name == "ppcomo"
    path.write_bytes(written.SerializeToString())
    [peer] = onnxruntime().InferenceSession(path).run(None, {"x": images.numpy()})
    assert difference(peer, logits) < 1e-5
    assert difference(load_runtime([[path]], "fp32", threads=1)(images.numpy()), logits) < 1e-5


def test_the_cases_cover_every_op():
    graphs = (trace(Function(it), noise((2, *SHAPE))) for it in CASES.values())
    others = {"conv", "batch_norm", "max_pool", "avg_pool", "global_avg_pool", "matmul"}
    others |= {"reshape", "transpose", "slice", "concat", "input", "number"}
    assert {node.op for graph in graphs for node in graph.nodes} == ELEMENTWISE | others


@pytest.mark.parametrize(
    "function",
    [
        paddle.sin,
        lambda x: x[:, ::2],
        lambda x: x.mean(1),
        lambda x: F.gelu(x, approximate=True),
        lambda x: F.adaptive_avg_pool2d(x, 5),
        lambda x: F.max_pool2d(x, 2, data_format="NHWC"),
        lambda x: x.astype("float64"),
        lambda x: F.relu_(x),
    ],
)
def test_anything_else_is_an_unknown_node_of_the_right_shape(function):
    images = noise((2, *SHAPE))
    graph = trace(Function(function), images)
    output = graph.nodes[graph.outputs[0]]
    assert (output.op, output.shape) == ("unknown", np.shape(function(images).numpy()))
