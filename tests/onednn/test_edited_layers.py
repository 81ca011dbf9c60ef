"""The network that the source describes is the one that runs, and the log says where."""

import shutil
import subprocess
import sys
from pathlib import Path

import paddle
import pytest
from edits import EDITS, mean, with_every_layer
from helpers import ROOT, TINY, read_metrics
from paddle import nn
from test_tuned_layers import FOREIGN, assert_like_stock, images

from ppcomo import COMO, onednn
from ppcomo.arch.layers import ConvNormAct


@pytest.fixture
def model():
    paddle.seed(0)
    return with_every_layer(6, 5)


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_trains_and_evaluates(name, model, monkeypatch, caplog):
    monkeypatch.setattr(*EDITS[name])
    assert_like_stock(model, images(), tolerance=1e-3)
    assert len(caplog.messages) == (name == "soft_maximum")


def test_an_edit_after_the_first_call_and_its_undoing(model, monkeypatch, caplog):
    model.eval()
    net, x = onednn.TunedNetwork(model), paddle.to_tensor(images())
    before = net(x)
    assert not caplog.messages
    with monkeypatch.context() as patch:
        patch.setattr(COMO, "forward", mean)
        assert not paddle.allclose(net(x), before, atol=1e-3)
        assert paddle.allclose(onednn.TunedNetwork(model)(x), model(x), atol=1e-5)
    assert paddle.equal_all(net(x), before)
    assert not caplog.messages


@pytest.mark.parametrize("name", ["mean", "responses", "Block", "SqueezeExcite", "Sequential"])
def test_the_convolutions_stay_tuned(name, model, monkeypatch, forbid_stock_convolutions):
    monkeypatch.setattr(*EDITS[name])
    forbid_stock_convolutions()
    onednn.TunedNetwork(model)(images()).sum().backward()
    assert model.block.shortcut.conv.weight.grad.any()


@pytest.mark.parametrize("method", ["forward", "responses", "conv_norm"])
def test_an_edit_of_one_layer_runs_and_stays(method, model):
    model.eval()
    layer, x = model.block.shortcut, paddle.to_tensor(images())
    before = model(x)
    setattr(layer, method, edit := lambda x: getattr(COMO, method)(layer, -x))
    assert paddle.allclose(onednn.TunedNetwork(model)(x), model(x), atol=1e-5)
    assert not paddle.allclose(model(x), before, atol=1e-4)
    assert vars(layer)[method] is edit


def test_an_edit_with_a_parameter(model, monkeypatch):
    def forward(self, x):
        return (self.mix.reshape([-1, 1, 1, 1, 1]) * paddle.stack(self.responses(x))).sum(0)

    for layer in (model.block.shortcut, model.fork.branches[0]):
        layer.mix = layer.create_parameter([layer.splits])
    monkeypatch.setattr(COMO, "forward", forward)
    assert_like_stock(model, images(), tolerance=1e-3)
    assert model.block.shortcut.mix.grad.any()


def test_other_parts_and_settings(model, caplog):
    model.stem[0].bn = nn.GroupNorm(2, 8)
    model.block.shortcut.conv = nn.Conv2D(8, 36, 3, 2, 1, bias_attr=False)
    model.block.shortcut.bn, model.block.shortcut.splits = nn.BatchNorm2D(36), 3
    model.block.shortcut.out_channels = 1  # Which only a layer with groups reads.
    assert_like_stock(model, images(), tolerance=1e-3)
    assert caplog.messages == [
        "On stock Paddle, which is slower: stem.0.bn (group_norm: no kernel)"
    ]


def test_the_log_names_what_runs_on_stock_paddle_once(caplog):
    units = [[ConvNormAct(6, 6), nn.ELU()] for _ in range(3)]
    model = nn.Sequential(*(it for unit in units for it in unit), nn.AdaptiveAvgPool2D(2))
    for _ in range(2):
        onednn.TunedNetwork(model)(images())
    assert caplog.messages == [
        "On stock Paddle, which is slower: 1 and 2 more (elu: no kernel); "
        "6 (pool2d: no kernel for this adaptive size)"
    ]


@pytest.mark.parametrize("name", [it for it in FOREIGN if it != "custom"])
def test_other_layers_and_hooks_are_tuned(name, caplog):
    onednn.TunedNetwork(FOREIGN[name]())(images())
    assert not caplog.messages


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("arch/como.py", "self.responses(x)", "self.responses(x)[:1]"),
        ("blueprints/combinations.py", "xp.maximum", "xp.add"),
        ("blueprints/activations.py", "relu(x)", "tanh(x)"),
    ],
)
def test_an_edited_source_file_trains(folders, file, old, new):
    shutil.copytree(ROOT / "ppcomo", "ppcomo", ignore=shutil.ignore_patterns("__pycache__"))
    source = Path("ppcomo", file)
    source.write_text(source.read_text().replace(old, new))

    def train(*settings):
        overrides = [word for it in ("Global.epochs=1", *settings) for word in ("-o", it)]
        arguments = [sys.executable, "-m", "ppcomo", "train", "-c", TINY, *overrides]
        return subprocess.run(arguments, capture_output=True, text=True, check=True).stderr

    one_step = "DataLoader.Train.sampler.batch_size=48"
    assert "tuned kernels" in train(one_step)
    train(one_step, "Global.tuned_kernels=false", "Global.output_dir=stock")
    [tuned], [stock] = read_metrics("run"), read_metrics("stock")
    assert tuned["train_loss"] == pytest.approx(stock["train_loss"], rel=1e-4)
