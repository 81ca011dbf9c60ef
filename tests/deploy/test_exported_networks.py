"""Each kind of network, in each format, against Paddle's own eager forward pass."""

import re

import numpy as np
import onnx
import paddle
import pytest
from helpers import randomise_norms
from paddle import nn

import ppcomo
from ppcomo.deploy.exporting import check_answers, difference, reduce_precision, write_model
from ppcomo.deploy.folder import Export, Manifest
from ppcomo.deploy.runtimes import load_runtime, onnxruntime

NARROW = [
    ("VGG11_COMO", 32, {"splits": 3}),
    ("ResNet18_COMO", 70, {"shortcut": "avgpool", "split_norm": False}),
    ("ResNeXt50_COMO", 16, {"placement": "all", "width": 16}),
    ("SE_ResNet34_COMO", 16, {"splits": 1}),
    ("WRN_28_10_COMO", 16, {"width": 4}),
    ("InceptionV3", 16, {}),
    ("Xception", 16, {}),
]


def noise(count, size):
    return np.random.default_rng(count).standard_normal((count, 3, size, size), np.float32)


def as_if_trained(name, size, **options):
    """With statistics that fit its maps: else a deep network's output forgets its input."""
    paddle.seed(0)
    model = randomise_norms(ppcomo.build_model(name, class_num=7, image_size=size, **options))
    for key, layer in model.named_sublayers():
        if isinstance(layer, nn.BatchNorm2D):
            layer._momentum = 0.0
            # A deep random network is chaotic: it amplifies even its own float32 rounding.
            layer.bias.set_value(layer.bias + 0.7)
            if ".body." in key:
                layer.weight.set_value(layer.weight * 0.3)
    with paddle.no_grad():
        model(paddle.to_tensor(noise(8, size)))
    model.eval()
    return model


def write(model, size, model_format, folder, precision="fp32"):
    shape = {"image_shape": (3, size, size), "class_num": 7, "transforms": []}
    manifest = Manifest(network="test", format=model_format, precision=precision, **shape)
    (folder := folder / model_format).mkdir()
    write_model(model, manifest, folder)
    if precision != "fp32":
        reduce_precision(manifest, folder, [noise(16, size)])
    return folder


def assert_exports_agree(model, size, folder):
    images = noise(5, size)
    with paddle.no_grad():
        logits = model(paddle.to_tensor(images))
    wanted, logits = nn.functional.softmax(logits).numpy(), logits.numpy()
    assert np.ptp(logits, axis=0).max() > 1e-2, "the comparison would be blind to early layers"
    exports = [Export.open(write(model, size, it, folder)) for it in ("paddle", "onnx")]
    assert exports[0].models[-1][0].suffix == ".pdmodel"
    for files in exports[0].models + exports[1].models:
        run = load_runtime([files], "fp32", threads=1)
        for count in (1, 5):
            found = run(images[:count])
            np.testing.assert_allclose(found, wanted[:count], rtol=0, atol=1e-4)
            assert difference(found, logits[:count]) < 1e-4


@pytest.mark.parametrize(("name", "size", "options"), NARROW, ids=[case[0] for case in NARROW])
def test_a_narrow_network_of_each_family_exports(name, size, options, tmp_path):
    assert_exports_agree(as_if_trained(name, size, **{"width": 8} | options), size, tmp_path)


@pytest.mark.full
@pytest.mark.parametrize("name", ppcomo.list_models())
def test_every_network_exports(name, tmp_path):
    """Width changes no operator, and at full width the sweep would take too long."""
    assert_exports_agree(as_if_trained(name, 32, width=16), 32, tmp_path)


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "size", "options"),
    [("ResNet34_COMO", 32, {}), ("ResNet50_COMO", 96, {}), ("InceptionV4", 107, {"width": 16})],
)
def test_full_widths_and_large_stems_export(name, size, options, tmp_path):
    assert_exports_agree(as_if_trained(name, size, **options), size, tmp_path)


def test_a_como_layer_is_one_convolution_and_a_max(tiny_exports):
    model = onnx.load(tiny_exports["onnx"] / "inference.onnx")
    onnx.checker.check_model(model, full_check=True)
    kinds = [node.op_type for node in model.graph.node]
    assert (kinds.count("Conv"), kinds.count("Max")) == (20, 3)  # ResNet18 has 17, and 3 shortcuts.
    assert "BatchNormalization" not in kinds
    for graph in Export.open(tiny_exports["paddle"]).models:
        assert not re.search(rb"batch_norm|layers\.py", graph[0].read_bytes())


def test_int8_is_standard_onnx_and_close_to_the_model(tmp_path):
    model, images = as_if_trained("ResNet18_COMO", 72, width=8), noise(5, 72)
    path = write(model, 72, "onnx", tmp_path, "int8") / "inference.onnx"
    onnx.checker.check_model(path, full_check=True)
    filters = [it for it in onnx.load(path).graph.initializer if len(it.dims) == 4]
    assert [it.data_type for it in filters] == [onnx.TensorProto.INT8] * 20
    largest = max(np.abs(onnx.numpy_helper.to_array(it)).max() for it in filters)
    assert 2 * 255 * int(largest) < 2**15  # Without VNNI, two products are added in 16 bits.
    library = onnxruntime()
    literally = library.SessionOptions()
    literally.graph_optimization_level = library.GraphOptimizationLevel.ORT_DISABLE_ALL
    [peer] = library.InferenceSession(path, literally).run(None, {"x": images})
    logits = model(paddle.to_tensor(images)).numpy()
    assert 1e-4 < difference(peer, logits) < 0.05
    assert 1e-4 < difference(ppcomo.Predictor(path.parent).run(images), logits) < 0.05


@pytest.mark.parametrize("name", ["relu", "leaky_relu", "gelu", "hardswish", "sigmoid"])
def test_any_activation_is_served_by_paddle_3_and_2(name, tmp_path):
    def activation(x):
        return getattr(paddle.nn.functional, name)(x)

    class Forked(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.a, self.b = paddle.nn.Conv2D(3, 5, 3), paddle.nn.Conv2D(3, 5, 3)
            self.c = paddle.nn.Conv2D(10, 7, 1)

        def forward(self, x):
            y = self.c(activation(paddle.concat([self.a(x), self.b(x)], 1)))
            gate = paddle.nn.functional.sigmoid(y.mean([2, 3], keepdim=True))
            return paddle.maximum(activation(y), paddle.multiply(x=y, y=gate)).mean([2, 3])

    model, images = Forked(), noise(3, 16)
    export = Export.open(write(model, 16, "paddle", tmp_path))
    assert check_answers(export, lambda x: model(paddle.to_tensor(x)).numpy(), images) < 1e-5
    assert export.models[-1][0].suffix == ".pdmodel" or name == "gelu"  # 3.3 has no old form of it.
