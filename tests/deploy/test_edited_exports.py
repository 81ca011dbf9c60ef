"""An edited layer is exported as it is written, or refused with the cause."""

import paddle
import pytest
from edits import EDITS, with_every_layer
from helpers import randomise_norms
from paddle import nn
from test_exported_networks import noise, write

from ppcomo import UserError
from ppcomo.deploy.exporting import check_answers
from ppcomo.deploy.folder import Export


@pytest.fixture
def model():
    paddle.seed(0)
    model = randomise_norms(with_every_layer(3, 7))
    model.eval()
    return model


def assert_exports(model, model_format, folder):
    export = Export.open(write(model, 12, model_format, folder))
    gap = check_answers(export, lambda x: model(paddle.to_tensor(x)).numpy(), 3 * noise(5, 12))
    assert gap < 1e-5


@pytest.mark.parametrize("name", ["mean", "clip", "gates", "conv_norm", "Block", "BatchNorm2D"])
def test_an_edit_is_exported_for_paddle(name, model, monkeypatch, tmp_path):
    monkeypatch.setattr(*EDITS[name])
    assert_exports(model, "paddle", tmp_path)


def hook(model):
    model.stem[0].conv.register_forward_post_hook(lambda _, __, y: y.abs())


def dilate(model):
    model.stem[0].conv = nn.Conv2D(3, 8, 3, padding=2, dilation=2)


def replace_norm(model):
    model.stem[0].bn = nn.Tanh()


@pytest.mark.parametrize("model_format", ["paddle", "onnx"])
@pytest.mark.parametrize("change", [hook, dilate, replace_norm])
def test_a_changed_part_is_exported(change, model_format, model, tmp_path):
    change(model)
    assert_exports(model, model_format, tmp_path)


@pytest.mark.usefixtures("without_paddle2onnx")
@pytest.mark.parametrize("name", [it for it in EDITS if it != "soft_maximum"])
def test_an_edit_needs_no_paddle2onnx(name, model, monkeypatch, tmp_path):
    monkeypatch.setattr(*EDITS[name])
    assert_exports(model, "onnx", tmp_path)


@pytest.mark.usefixtures("without_paddle2onnx")
def test_without_paddle2onnx_an_unknown_operation_is_refused(model, monkeypatch, tmp_path):
    monkeypatch.setattr(*EDITS["soft_maximum"])
    with pytest.raises(UserError, match=r"block.shortcut runs stack.*needs paddle2onnx"):
        write(model, 12, "onnx", tmp_path)


@pytest.mark.old_python
def test_an_unknown_operation_goes_through_paddle2onnx(model, tmp_path):
    model.stem[0].bn = nn.GroupNorm(2, 8)
    assert_exports(model, "onnx", tmp_path)
