"""The tuned path against stock Paddle: outputs, gradients and running statistics."""

import copy

import numpy as np
import paddle
import pytest
from float64_step import assert_step_is_right
from paddle import nn

from ppcomo import build_model, onednn
from ppcomo.arch import build
from ppcomo.arch.layers import Block, ClassifierHead, ConvNormAct
from ppcomo.blueprints.parts import (
    Branches,
    Como,
    Conv,
    Dropout,
    Head,
    Norm,
    Pool,
    Relu,
    Residual,
    SqueezeExcite,
)

needs_bf16 = pytest.mark.skipif(not onednn.supports_bf16(), reason="no bfloat16 instructions")

PARTS = {
    "conv": Conv(6, 19),
    "stem": Conv(6, 16, 7, stride=2),
    "pointwise": Conv(6, 33, 1, stride=2, relu=False),
    "wide kernel": Conv(6, 5, (1, 7)),
    "tall kernel": Conv(6, 5, (3, 1)),
    "unpadded": Conv(6, 8, 3, padding=0),
    "bias": Conv(6, 7, batch_norm=False),
    "bare": Conv(6, 7, batch_norm=False, bias=False, relu=False),
    "grouped": Conv(6, 12, groups=3),
    "depthwise": Conv(6, 6, stride=2, groups=6),
    **{f"como{splits}": Como(6, 17, stride=2, splits=splits) for splits in (1, 2, 3, 4)},
    "como without norm": Como(6, 16, 1, batch_norm=False, relu=False, splits=3),
    "grouped como": Como(6, 10, groups=2, splits=3),
    "depthwise como": Como(6, 6, groups=6),
    "norm": Norm(6),
    "relu and dropout": [Conv(6, 9, relu=False), Relu(), Dropout(0.3)],
    "max pool": [Conv(6, 18), Pool("max", 3, 2, 1)],
    "ceil max pool": [Conv(6, 5), Pool("max", 2, 2, ceil_mode=True)],
    "same max pool": [Conv(6, 5, relu=False), Pool("max", 3, 1, 1)],
    "average pool": [Conv(6, 18), Pool("avg", 3, 1, 1)],
    "ceil average pool": [Conv(6, 5), Pool("avg", 2, 2, ceil_mode=True)],
    "identity block": Residual([Conv(6, 9), Conv(9, 6, relu=False)]),
    "como block": Residual(Como(6, 9, stride=2, relu=False), Como(6, 9, stride=2, relu=False)),
    "pre-activation block": Residual(
        [Norm(6), Conv(6, 6, batch_norm=False, relu=False)], relu=False
    ),
    "gated block": Residual([Conv(6, 6, relu=False), SqueezeExcite(6, 3)]),
    "branches": [Branches([Conv(6, 3, 1), (), [Pool("max", 3, 1, 1), Conv(6, 17)]]), Conv(26, 4)],
    "head": Head(6, 11, dropout=0.25),
}


@pytest.fixture(autouse=True)
def seeded():
    paddle.seed(0)


def images(batch=3, channels=6, height=11, width=9):
    nhwc = np.random.default_rng(0).normal(0.3, 1, (batch, height, width, channels))
    return nhwc.astype("float32").transpose(0, 3, 1, 2)


def with_varied_norms(model):
    for layer in model.sublayers(include_self=True):
        if isinstance(layer, nn.BatchNorm2D):
            for tensor, low in zip(layer.parameters(), (0.5, -0.5, -0.5, 0.5), strict=True):
                tensor.set_value(paddle.uniform(tensor.shape, min=low, max=low + 1))
    return model


def observe(model, run, x):
    """All that a training step and then an evaluation produce."""
    paddle.seed(1)
    x = paddle.to_tensor(np.ascontiguousarray(x), stop_gradient=False)
    y = run(x)
    weights = np.random.default_rng(1).normal(size=y.shape).astype("float32")
    (y * paddle.to_tensor(weights)).sum().backward()
    seen = {"y": y, "dx": x.grad, **model.state_dict()}
    seen |= {f"d {name}": it.grad for name, it in model.named_parameters() if it.grad is not None}
    model.eval()
    with paddle.no_grad():
        seen["evaluation"] = run(x)
    return {name: tensor.numpy() for name, tensor in seen.items()}


def assert_like_stock(model, x, tolerance=1e-4):
    twin = copy.deepcopy(with_varied_norms(model))
    for original, copied in zip(model.parameters(), twin.parameters(), strict=True):
        copied.stop_gradient = original.stop_gradient
    stock = observe(twin, twin, x)
    tuned = observe(model, onednn.TunedNetwork(model), x)
    assert tuned.keys() == stock.keys()
    for name, expected in stock.items():
        assert tuned[name].shape == expected.shape, name
        error = np.linalg.norm(tuned[name] - expected)
        assert error <= tolerance * (np.linalg.norm(expected) + 0.1), name


@pytest.mark.parametrize("name", PARTS)
def test_unit(name, caplog):
    assert_like_stock(build(PARTS[name]), images())
    assert not caplog.messages


@needs_bf16
@pytest.mark.parametrize("name", PARTS)
def test_unit_in_bfloat16(name):
    model = with_varied_norms(build(PARTS[name]))
    assert_step_is_right(PARTS[name], model, images(batch=13), "bfloat16")
    model.eval()
    x = paddle.to_tensor(np.ascontiguousarray(images(batch=13)))
    with paddle.no_grad():
        found, expected = onednn.TunedNetwork(model, "bfloat16")(x).numpy(), model(x).numpy()
    assert np.linalg.norm(found - expected) < 0.01 * np.linalg.norm(expected)


@pytest.mark.parametrize("name", ["ResNet18_COMO", "VGG11_COMO"])
def test_network(name):
    model = build_model(name, class_num=7, image_size=32, width=5, splits=3)
    assert_like_stock(model, images(5, 3, 35, 29), tolerance=2e-3)


def test_winograd_and_im2col_convolutions_in_a_network():
    block = Residual(Conv(35, 35, relu=False), relu=False)
    halving = [Como(35, 33, stride=2, relu=False), Conv(33, 240, stride=2, relu=False)]
    assert_like_stock(build([block, halving]), images(16, 35, 20, 16), tolerance=1e-3)


@pytest.mark.parametrize("channels", [4, 12, 24])
def test_a_narrow_strided_projection_of_a_large_map(channels):
    assert_like_stock(build(Conv(channels, 8, 1, stride=2)), images(2, channels, 56, 56))


def test_weights_too_large_to_fold(monkeypatch):
    monkeypatch.setattr("ppcomo.onednn.folding.MOST_WEIGHTS", 0)
    assert_like_stock(build([PARTS["identity block"], PARTS["como block"]]), images())


@pytest.mark.parametrize("shape", [(1, 6, 1, 1), (1, 6, 2, 5), (2, 6, 1, 3)])
def test_tiny_batches(shape):
    assert_like_stock(build(Como(6, 4)), images(*shape))


def test_statistics_survive_a_large_mean():
    x = images() + 1000
    model = build(Norm(6))
    onednn.TunedNetwork(model)(x)
    variance = x.astype("float64").var(axis=(0, 2, 3))
    np.testing.assert_allclose(model.bn._variance.numpy(), 0.9 + 0.1 * variance, rtol=1e-5)


def test_identical_splits_share_the_gradient():
    model = build(Como(6, 4, batch_norm=False, bias=False, splits=2))
    model.conv.weight.set_value(np.tile(model.conv.weight.numpy()[:4], (2, 1, 1, 1)))
    onednn.TunedNetwork(model)(images()).sum().backward()
    first, second = np.split(model.conv.weight.grad.numpy(), 2)
    assert first.any()
    np.testing.assert_allclose(first, second, rtol=1e-5)


@pytest.mark.skipif(paddle.__version__ < "3", reason="its maximum gives a tie to one side")
@pytest.mark.parametrize("splits", [2, 3])
@pytest.mark.parametrize("where", ["alone", "in a block"])
def test_exact_ties_go_as_in_stock_paddle(where, splits):
    """Small integers tie all the time: between splits, in a pool's window, and with ReLU's zero."""
    como = Como(6, 6, 1, batch_norm=False, bias=False, relu=where == "alone", splits=splits)
    model = build([como if where == "alone" else Residual(como), Pool("max", 3, 2, 1)])
    [weight] = model.parameters()
    weight.set_value(np.random.default_rng(0).integers(-1, 2, weight.shape).astype("float32"))
    assert_like_stock(model, (images() - 0.3).round(), tolerance=1e-5)


@pytest.mark.parametrize("frozen", [0, 1])
def test_frozen_stage(frozen):
    model = build([Conv(6, 8), Residual(Como(8, 8, relu=False)), Head(8, 3)])
    model[frozen].eval()
    for parameter in model[frozen].parameters():
        parameter.stop_gradient = True
    assert_like_stock(model, images())


def test_shared_layer():
    unit = ConvNormAct(6, 6)
    assert_like_stock(nn.Sequential(unit, nn.ReLU(), unit), images())


def test_identity():
    assert_like_stock(nn.Sequential(ConvNormAct(6, 6), nn.Identity()), images())


def test_a_parameter_that_forward_does_not_use():
    unit = ConvNormAct(6, 6)
    unit.spare = unit.create_parameter([3])
    assert_like_stock(unit, images())


class Doubled(ConvNormAct):
    def forward(self, x):
        return 2 * super().forward(x)


class Custom(nn.Layer):
    def __init__(self):
        super().__init__()
        self.stages = build([Conv(6, 8), Como(8, 8)])
        self.head = nn.Sequential(nn.Linear(8, 4), nn.ReLU(), nn.Dropout(0.5))

    def forward(self, x):
        first = self.stages[0](x)
        return self.head((first * self.stages[1](first.flip(2)[:, :, :, ::1])).mean(axis=[2, 3]))


def hooked(layer_of):
    model = build([Conv(6, 8), Residual(Conv(8, 8, relu=False)), Head(8, 3)])
    layer_of(model).register_forward_post_hook(lambda layer, inputs, output: output.tanh())
    return model


def dilated():
    unit = ConvNormAct(6, 8)
    unit.conv = nn.Conv2D(6, 8, 3, padding=2, dilation=2, bias_attr=False)
    return unit


FOREIGN = {
    "between": lambda: nn.Sequential(
        ConvNormAct(6, 8), nn.GELU(), ConvNormAct(8, 8), ClassifierHead(8, 3)
    ),
    "in a block": lambda: Block(nn.Sequential(ConvNormAct(6, 6), nn.Tanh()), nn.Sequential()),
    "subclass": lambda: nn.Sequential(Doubled(6, 8), ConvNormAct(8, 8)),
    "custom": Custom,
    "dilated": dilated,
    "hook on the model": lambda: hooked(lambda model: model),
    "hook on a unit": lambda: hooked(lambda model: model[1].body),
    "hook inside a unit": lambda: hooked(lambda model: model[0].conv),
}


@pytest.mark.parametrize("name", FOREIGN)
def test_foreign_layers(name):
    model = FOREIGN[name]()
    assert_like_stock(model, images())


@pytest.mark.parametrize("name", ["como3", "grouped como", "como without norm"])
def test_a_hook_gets_the_splits_responses_from_the_tuned_kernels(name, forbid_stock_convolutions):
    layer, x, seen = build(PARTS[name]), paddle.to_tensor(images()), []
    layer.eval()
    expected = paddle.stack(layer.responses(x)).numpy()
    layer.register_forward_post_hook(lambda it, inputs, _: seen.extend(it.responses(*inputs)))
    forbid_stock_convolutions()
    with paddle.no_grad():
        onednn.TunedNetwork(layer)(x)
    np.testing.assert_allclose(paddle.stack(seen).numpy(), expected, atol=1e-4)


def test_units_inside_a_custom_layer_are_tuned(forbid_stock_convolutions):
    forbid_stock_convolutions()
    assert onednn.TunedNetwork(Custom())(images()).shape == [3, 4]
