"""Other libraries' networks, and those that must not be written from one trace."""

import numpy as np
import paddle
import pytest
from paddle import nn
from test_exported_networks import noise, write

from ppcomo import UserError, expand
from ppcomo.deploy.exporting import check_answers, difference
from ppcomo.deploy.folder import Export
from ppcomo.deploy.runtimes import onnxruntime


def assert_exports(model, images, folder):
    model.eval()
    export = Export.open(write(model, images.shape[2], "onnx", folder))
    check_answers(export, lambda x: model(paddle.to_tensor(x)).numpy(), images)


def calibrated(model, images):
    """With statistics that fit its maps, so that the output depends on the input."""
    for layer in model.sublayers():
        if isinstance(layer, nn.BatchNorm2D | nn.BatchNorm):
            layer._momentum = 0.0
            layer.bias.set_value(layer.bias + 0.7)
    with paddle.no_grad():
        model(paddle.to_tensor(images))
        model.eval()
        assert np.ptp(model(paddle.to_tensor(images)).numpy(), axis=0).max() > 1e-2
    return model


@pytest.mark.usefixtures("without_paddle2onnx")
@pytest.mark.parametrize("name", ["mobilenet_v3_small", "shufflenet_v2_x0_25"])
def test_paddle_visions_networks_are_written_directly(name, tmp_path):
    paddle.seed(0)
    model, images = getattr(paddle.vision.models, name)(num_classes=7), noise(8, 64)
    assert_exports(calibrated(model, images), images, tmp_path)


@pytest.mark.usefixtures("without_paddle2onnx")
@pytest.mark.parametrize("name", ["PPLCNet_x0_25", "ResNet18_vd"])
def test_paddleclas_networks_are_written_directly_when_expanded(name, tmp_path):
    paddle.seed(0)
    model, images = getattr(pytest.importorskip("paddleclas"), name)(class_num=7), noise(8, 64)
    assert_exports(expand(calibrated(model, images), image_size=64), images, tmp_path)


class Branching(nn.Layer):
    def __init__(self, on_data):
        super().__init__()
        self.conv, self.on_data = nn.Conv2D(3, 7, 3), on_data

    def forward(self, x):
        y = self.conv(x).mean([2, 3])
        if self.on_data:
            if x.flatten().max(0) > 5:
                y = -y
        elif x.shape[0] > 16:
            y = -y
        return y


@pytest.mark.usefixtures("without_paddle2onnx")
@pytest.mark.parametrize("on_data", [False, True])
def test_a_branch_is_refused_without_paddle2onnx(on_data, tmp_path):
    with pytest.raises(UserError, match="needs paddle2onnx"):
        write(Branching(on_data), 8, "onnx", tmp_path)


@pytest.mark.old_python
@pytest.mark.parametrize("on_data", [False, True])
def test_paddle2onnx_writes_both_sides_of_a_branch(on_data, tmp_path):
    model, images = Branching(on_data), noise(20, 8)
    images[1:] += 9
    session = onnxruntime().InferenceSession(write(model, 8, "onnx", tmp_path) / "inference.onnx")
    for batch in (images[:1], images):  # `Predictor` would cut the batch into pieces.
        [found] = session.run(None, {"x": batch})
        assert difference(found, model(paddle.to_tensor(batch)).numpy()) < 1e-4


@pytest.mark.parametrize(
    "model_format", ["paddle", pytest.param("onnx", marks=pytest.mark.old_python)]
)
def test_a_branch_that_paddle_would_lose_is_refused(model_format, monkeypatch, tmp_path):
    monkeypatch.setattr(
        Branching, "forward", lambda m, x: m.conv(x if x.shape[0] < 16 else -x).mean([2, 3])
    )
    with pytest.raises(UserError, match="Branching tests the batch size"):
        write(Branching(False), 8, model_format, tmp_path)
