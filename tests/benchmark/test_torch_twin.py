"""The PyTorch peer of a traced network must do that network's work, and no more."""

import subprocess
import sys

import numpy as np
import paddle
import pytest
from helpers import randomise_norms
from paddle import nn
from paddle.vision import models

from ppcomo import UserError, build_model
from ppcomo.benchmark.backbones import portable_graph
from ppcomo.utils.arrays import relative_difference

torch = pytest.importorskip("torch")
from ppcomo.benchmark.torch_twin import TorchTwin  # noqa: E402


def theirs(name, **options):
    arch = pytest.importorskip("paddleclas.ppcls.arch")
    arch.logger.init_logger()
    return getattr(arch, name)(class_num=5, **options)


def full(make, side=64):
    return pytest.param(make, side, marks=pytest.mark.full)


def images(side, batch=2):
    return np.random.default_rng(0).standard_normal((batch, 3, side, side), np.float32)


@pytest.mark.parametrize(
    ("make", "side"),
    [
        (lambda: build_model("ResNet18_COMO", class_num=5, image_size=32, width=4), 32),
        (lambda: theirs("MobileNetV3_small_x0_35", dropout_prob=0), 64),
        (lambda: models.shufflenet_v2_x0_25(num_classes=5), 64),
        full(lambda: theirs("PPLCNet_x1_0", dropout_prob=0)),
        full(lambda: theirs("ResNet18_vd")),
        full(lambda: theirs("PPHGNet_tiny")),
        full(lambda: theirs("EfficientNetB0")),
        full(lambda: models.mobilenet_v2(num_classes=5)),
        full(lambda: models.googlenet(num_classes=5), 224),
    ],
)
def test_the_twin_computes_the_same_function_with_as_many_weights(make, side):
    paddle.seed(0)
    model = randomise_norms(make())
    twin = TorchTwin(portable_graph(model, images(side), training=False))
    model.eval()
    expected = paddle.utils.flatten(model(paddle.to_tensor(images(side, 3))))
    outputs = twin(torch.from_numpy(images(side, 3)))
    for ours, stock in zip(outputs, expected, strict=True):
        assert relative_difference(ours.detach().numpy(), stock.numpy()) < 1e-4
    sum(it.sum() for it in outputs).backward()
    paddle.add_n([it.sum() for it in expected]).backward()
    sizes = [it.grad.numel() for it in twin.parameters()]
    assert sorted(sizes) == sorted(it.size for it in model.parameters() if it.grad is not None)


def test_in_training_it_uses_the_batch_and_drops_out_in_the_usual_operations():
    paddle.seed(0)
    layers = nn.Conv2D(3, 8, 3), nn.BatchNorm2D(8), nn.ReLU6(), nn.Hardsigmoid(), nn.Dropout(0.25)
    model = nn.Sequential(*layers)
    twin = TorchTwin(portable_graph(model, images(16), training=True))
    [output] = twin(torch.from_numpy(images(16, 3)))
    kept, expected = output.detach().numpy(), model[:-1](paddle.to_tensor(images(16, 3))).numpy()
    assert (kept == 0).mean() == pytest.approx(0.25, abs=0.05)
    scale = kept[kept > 0] / expected[kept > 0]
    np.testing.assert_allclose(scale, scale[0], rtol=1e-5)
    assert len(twin.steps) == len(layers)


def test_its_process_needs_no_paddle():
    modules = "sys, ppcomo.benchmark.backbones, ppcomo.benchmark.torch_twin"
    code = f"import {modules}; assert 'paddle' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_an_unknown_operation_is_refused():
    with pytest.raises(UserError, match="softmax"):
        TorchTwin(portable_graph(nn.Softmax(), images(4), training=False))
