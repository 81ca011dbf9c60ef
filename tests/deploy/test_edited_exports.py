"""An edited layer is exported as it is written, or refused with the cause."""

import numpy as np
import paddle
import pytest
from edits import EDITS, with_every_layer
from helpers import randomise_norms
from paddle import nn
from test_export_command import needs_paddle2onnx
from test_exported_networks import noise, write

from ppcomo import UserError
from ppcomo.arch.folding import fold_batch_norms
from ppcomo.deploy.exporting import check_answers
from ppcomo.deploy.folder import Export

FORMATS = ["paddle", pytest.param("onnx", marks=needs_paddle2onnx)]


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


@pytest.mark.parametrize("name", EDITS)
def test_folding_keeps_an_edit(name, model, monkeypatch):
    monkeypatch.setattr(*EDITS[name])
    x = paddle.to_tensor(noise(2, 12))
    before = model(x).numpy()
    fold_batch_norms(model)
    np.testing.assert_allclose(model(x).numpy(), before, atol=1e-5)


def test_a_unit_with_a_spare_parameter_is_folded(model):
    unit = model.stem[0]
    unit.spare = unit.create_parameter([2])
    fold_batch_norms(model)
    assert set(unit.state_dict()) == {"spare", "conv.weight", "conv.bias"}


@pytest.mark.parametrize("model_format", FORMATS)
@pytest.mark.parametrize("name", ["mean", "clip", "gates", "conv_norm", "Block", "BatchNorm2D"])
def test_an_edit_is_exported(name, model_format, model, monkeypatch, tmp_path):
    monkeypatch.setattr(*EDITS[name])
    assert_exports(model, model_format, tmp_path)


def hook(model):
    model.stem[0].conv.register_forward_post_hook(lambda _, __, y: y.abs())


def dilate(model):
    model.stem[0].conv = nn.Conv2D(3, 8, 3, padding=2, dilation=2)


def replace_norm(model):
    model.stem[0].bn = nn.Tanh()


@pytest.mark.parametrize("model_format", FORMATS)
@pytest.mark.parametrize("change", [hook, dilate, replace_norm])
def test_a_changed_part_is_exported(change, model_format, model, tmp_path):
    change(model)
    assert_exports(model, model_format, tmp_path)


@pytest.mark.parametrize("name", EDITS)
def test_without_paddle2onnx_an_edit_is_refused(name, model, monkeypatch, tmp_path):
    monkeypatch.setattr(*EDITS[name])
    monkeypatch.setattr("ppcomo.deploy.runtimes.is_installed", lambda it: it != "paddle2onnx")
    with pytest.raises(UserError, match=rf"{EDITS[name][1]} has been changed.*needs paddle2onnx"):
        write(model, 12, "onnx", tmp_path)
