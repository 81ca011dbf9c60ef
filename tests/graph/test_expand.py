import numpy as np
import paddle
import pytest
from helpers import assert_same_arrays, randomise_norms
from paddle import nn
from paddle.nn import functional as F

import ppcomo
from ppcomo import COMO, UserError, build_model, expand
from ppcomo.arch import como_layers, get_weights
from ppcomo.models.complexity import measure


def images(size=32, count=2, channels=3):
    shape = (count, channels, size, size)
    return paddle.to_tensor(np.random.default_rng(1).standard_normal(shape), "float32")


def as_if_trained(model):
    random = np.random.default_rng(0)
    for layer in model.sublayers():
        if isinstance(layer, nn.BatchNorm2D | nn.BatchNorm):
            for tensor, centre in zip(layer.parameters(), (1, 0, 0, 1), strict=True):
                tensor.set_value(
                    random.uniform(centre - 0.3, centre + 0.3, tensor.shape).astype("f")
                )
    model.eval()
    return model


def assert_same_function(wider, model, batch):
    with paddle.no_grad():
        ours, theirs = wider(batch).numpy(), model(batch).numpy()
    assert np.abs(ours - theirs).max() <= 1e-5 * np.abs(theirs).max()


class OwnBlock(nn.Layer):
    """Everything between the layers is a function, and the shortcut comes first."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.skip = nn.Conv2D(inputs, outputs, 1, 2, bias_attr=False)
        self.a = nn.Conv2D(inputs, outputs, 3, 2, 1)
        self.b = nn.Conv2D(outputs, outputs, 3, padding=1)
        self.gate = nn.Conv2D(outputs, outputs, 1)

    def forward(self, x):
        skip, y = self.skip(x), self.b(F.relu_(self.a(x)))
        return F.relu(skip + y * F.sigmoid(self.gate(y.mean([2, 3], keepdim=True))))


class OwnNet(nn.Layer):
    def __init__(self):
        super().__init__()
        self.first = nn.Conv2D(3, 4, 3, 2, 1)
        self.same_size = nn.Conv2D(4, 6, 3, padding=1)
        self.after_pool = nn.Conv2D(6, 8, 5, padding="SAME", groups=2)
        self.norm = nn.BatchNorm(8, act="relu", epsilon=1e-2)
        self.left = nn.Conv2D(8, 4, 1)
        self.right = nn.Sequential(nn.Conv2D(8, 4, 1), nn.Conv2D(4, 4, 3, padding=1))
        self.unlisted = [self.add_sublayer("strided", nn.Conv2D(8, 10, 3, 2, 2, dilation=2))]
        self.block = OwnBlock(10, 12)
        self.unused = nn.Conv2D(12, 24, 3, 2)
        self.fc = nn.Linear(12 * 2 * 2, 5)

    def forward(self, x):
        x = F.max_pool2d(self.same_size(F.relu(self.first(x))), 2)
        x = self.norm(self.after_pool(x))
        x = paddle.concat([self.left(x), self.right(x)], axis=1)
        return self.fc(self.block(self.unlisted[0](x)).flatten(1))


@pytest.fixture(autouse=True)
def seeded():
    paddle.seed(0)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ResNet18", {}),
        ("ResNet18", {"shortcut": "avgpool", "stem": "large"}),
        ("ResNet50", {}),
        ("VGG13", {}),
    ],
)
def test_our_network_becomes_its_como_variant(name, options):
    options = {"class_num": 7, "image_size": 32, "width": 4, **options}
    model = as_if_trained(build_model(name, **options))
    wider = expand(model, splits=3, image_size=32)
    variant = build_model(f"{name}_COMO", splits=3, **options)
    assert wider.expanded_layers == list(como_layers(variant))
    ppcomo.save_weights(wider, "wider.pdparams")
    ppcomo.load_weights(variant, "wider.pdparams")
    variant.eval()
    assert_same_function(wider, model, images())
    assert_same_function(variant, model, images())


def test_a_users_own_network(caplog, monkeypatch):
    model = as_if_trained(OwnNet())
    wider = expand(model, image_size=32)
    assert wider.expanded_layers == ["after_pool", "strided", "block.skip"]
    assert "after_pool, strided, block.skip" in caplog.text
    assert wider.unlisted == [wider.strided]
    assert wider.after_pool.bn._epsilon == 1e-2
    assert wider.block.skip.conv.weight.shape == [24, 10, 3, 3]
    assert_same_function(wider, model, images())


def test_paddle_visions_networks():
    resnet = as_if_trained(paddle.vision.models.resnet18(num_classes=5))
    wider = expand(resnet, image_size=32)
    assert wider.expanded_layers == [f"layer{n}.0.downsample.0" for n in (2, 3, 4)]
    assert_same_function(wider, resnet, images())

    layout = [4, "M", 8, "M", 16, 16, "M", 32, "M", 32, "M"]
    features = as_if_trained(paddle.vision.models.vgg.make_layers(layout, batch_norm=True))
    wider = expand(features, image_size=32)
    assert wider.expanded_layers == ["4", "8", "15"]
    assert_same_function(wider, features, images())

    lenet = as_if_trained(paddle.vision.models.LeNet())
    wider = expand(lenet, image_size=28)
    assert wider.expanded_layers == ["features.3"]
    assert_same_function(wider, lenet, images(28, channels=1))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("ResNet18_vd", [f"blocks.{n}.short.conv" for n in (0, 2, 4, 6)]),
        pytest.param(
            "ResNet50", [f"blocks.{n}.short.conv" for n in (0, 3, 7, 13)], marks=pytest.mark.full
        ),
        pytest.param(
            "SE_ResNeXt50_32x4d",
            [f"bb_{n}_0.short._conv" for n in range(4)],
            marks=pytest.mark.full,
        ),
    ],
)
def test_paddleclas_networks(name, expected):
    model = as_if_trained(getattr(pytest.importorskip("paddleclas"), name)(class_num=5))
    wider = expand(model, image_size=64)
    assert wider.expanded_layers == expected
    assert_same_function(wider, model, images(64))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("PPLCNet_x1_0", [f"blocks{n}.0.dw_conv.conv" for n in (3, 4, 5, 6)]),
        ("MobileNetV3_large_x1_0", [f"blocks.{n}.bottleneck_conv.conv" for n in (1, 3, 6, 12)]),
    ],
)
def test_a_depthwise_separable_network_gets_grouped_como(name, expected):
    model = as_if_trained(getattr(pytest.importorskip("paddleclas"), name)())
    wider = expand(model, image_size=64)
    assert wider.expanded_layers == expected
    assert all(groups > 1 for _, groups in como_layers(wider).values())
    assert_same_function(wider, model, images(64))
    assert 1 < measure(wider, 64)[""].flops / measure(model, 64)[""].flops < 1.05


def test_parameters_keep_their_names_rates_and_regularisers():
    decay = paddle.regularizer.L2Decay(0.0)
    filters, gain = (paddle.ParamAttr(it, None, 0.1, decay) for it in ("dw_weights", "dw_scale"))
    stem, conv = (
        nn.Conv2D(3, 3, 3, 2, groups=3),
        nn.Conv2D(3, 3, 3, 2, groups=3, weight_attr=filters),
    )
    model = as_if_trained(nn.Sequential(stem, conv, nn.BatchNorm(3, "swish", param_attr=gain)))
    for wider in (expand(model, image_size=32), expand(model, image_size=32)):
        assert wider.expanded_layers == ["1"]
        assert_same_function(wider, model, images())
        for ours, name in [(wider[1].conv.weight, "dw_weights"), (wider[1].bn.weight, "dw_scale")]:
            assert ours.name.startswith(name)
            assert ours.optimize_attr == {"learning_rate": 0.1}
            assert str(ours.regularizer) == str(decay)


class Wired(nn.Layer):
    def __init__(self, block):
        super().__init__()
        self.a, self.b = nn.Conv2D(6, 8, 3, 2, 1), nn.Conv2D(8, 8, 3, padding=1)
        self.skip, self.first, self.block = nn.Conv2D(6, 8, 1, 2), nn.Conv2D(3, 6, 3), block

    def forward(self, x):
        return {"map": self.block(self.first(x), lambda it: self.b(self.a(it)), self.skip)}


@pytest.mark.parametrize(
    "block",
    [
        lambda x, body, skip: body(x) + skip(x) if x.abs().mean() > 0 else x,
        lambda x, body, skip: F.relu_(body(x).add_(skip(x))),
        lambda x, body, skip: body(x) + skip(x) + (body(-x) + skip(-x)),
        lambda x, body, skip: body(x) + skip(x=x),
        lambda x, body, skip: paddle.stack([body(x), skip(x)]).sum(0),
    ],
    ids=["a branch on the data", "in place", "shared", "by keyword", "unknown operations"],
)
def test_a_shortcut_is_found_however_the_block_is_written(block):
    assert expand(Wired(block), image_size=16).expanded_layers == ["skip"]


def test_the_original_is_untouched_and_shares_nothing():
    model = randomise_norms(build_model("ResNet18", class_num=3, image_size=32, width=4))
    model.stage1.eval()
    model.stage2[0].shortcut.conv.weight.stop_gradient = True
    before = get_weights(model)
    with paddle.no_grad():
        wider = expand(model, image_size=32)
    for network in (model, wider):
        assert (network.stage1.training, network.stage2[0].shortcut.bn.training) == (False, True)
        assert network.stage2[0].shortcut.conv.weight.stop_gradient
        assert not any(layer._forward_post_hooks for layer in network.sublayers(True))
        assert all(parameter.grad is None for parameter in network.parameters())
    for parameter in wider.parameters():
        parameter.set_value(paddle.zeros_like(parameter))
    assert_same_arrays(get_weights(model), before)
    assert not como_layers(model)


@pytest.mark.parametrize("splits", [2, 3])
@pytest.mark.parametrize("name", ["ours", "without batch norm"])
def test_the_splits_drift_apart_within_each_channel(name, splits):
    if name == "ours":
        model = build_model("VGG11", class_num=5, image_size=32, width=4)
    else:
        features = paddle.vision.models.vgg.make_layers([8, "M", 16, "M", 24, "M", 32, "M"])
        model = nn.Sequential(features, nn.Flatten(), nn.Linear(128, 5))
    wider, batch = expand(model, splits, 32), images(count=16)
    optimizer = paddle.optimizer.Momentum(0.003, parameters=wider.parameters())
    for _ in range(10):
        F.cross_entropy(wider(batch), paddle.arange(16) % 5).backward()
        optimizer.step()
        optimizer.clear_grad()

    contested = []

    def note(layer, inputs):
        winners = paddle.stack(layer.responses(*inputs)).argmax(0).numpy()
        shares = np.array([(winners == split).mean((0, 2, 3)) for split in range(splits)])
        assert shares.mean(axis=1).min() > 0.1
        contested.append((shares.max(axis=0) < 0.95).mean())

    for layer in wider.sublayers():
        if isinstance(layer, COMO):
            layer.register_forward_pre_hook(note)
    wider(batch)
    assert len(contested) == 3
    # Without batch norm to centre them, one split soon leads everywhere in most channels.
    assert min(contested) > (0.9 if name == "ours" else 0.1)


class TwoConvolutions(nn.Layer):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.wide = nn.Conv2D(inputs, outputs, 3, outputs // inputs, 1)
        self.narrow = nn.Conv2D(inputs, outputs, 1, outputs // inputs)

    def forward(self, x):
        return self.wide(x) + self.narrow(x)


def test_a_residual_branch_of_one_convolution_in_float64():
    model = nn.Sequential(nn.Conv2D(3, 4, 3), TwoConvolutions(4, 4), TwoConvolutions(4, 8))
    model.to(dtype="float64")
    wider = expand(model, image_size=(32, 20))
    assert wider.expanded_layers == ["2.narrow"]
    assert_same_function(wider, model, images().astype("float64"))


def test_named_layers():
    model = as_if_trained(OwnNet())
    wider = expand(model, image_size=32, layers=["first", "left", "right.1"])
    assert list(como_layers(wider)) == ["first", "left", "right.1"]
    assert_same_function(wider, model, images())

    ours = as_if_trained(build_model("ResNet18", class_num=3, image_size=32, width=4))
    wider = expand(ours, image_size=32, layers="stage1.0.body.0")
    assert list(como_layers(wider)) == ["stage1.0.body.0"]
    assert_same_function(wider, ours, images())


def test_a_batch_norm_that_is_not_the_convolutions_own_stays():
    model = as_if_trained(
        nn.Sequential(nn.Conv2D(3, 4, 3), nn.Conv2D(4, 8, 3, 2), nn.ReLU(), nn.BatchNorm2D(8))
    )
    wider = expand(model, image_size=32)
    assert isinstance(wider[3], nn.BatchNorm2D)
    assert_same_function(wider, model, images())


class Doubled(nn.Conv2D):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    ("make", "arguments", "words"),
    [
        (
            lambda: nn.Sequential(nn.Conv2D(3, 4, 3, 2), nn.Conv2D(4, 8, 3)),
            {},
            "no reduction layer",
        ),
        (lambda: nn.Linear(2, 2), {}, "no reduction layer"),
        (lambda: build_model("ResNet18_COMO", width=4), {}, "has COMO layers already"),
        (lambda: build_model("VGG11", width=4, backend="torch"), {}, "paddle.nn.Layer"),
        (lambda: nn.Sequential(nn.Conv2D(3, 4, 3), Doubled(4, 8, 3, 2)), {}, "would change"),
        (lambda: nn.Sequential(nn.Conv2D(3, 4, 3, data_format="NHWC")), {}, "NCHW"),
        (OwnNet, {"image_size": 64}, "image_size"),
        (OwnNet, {"splits": 0}, "splits"),
        (OwnNet, {"layers": ["frist"]}, "Did you mean first"),
        (OwnNet, {"layers": ["block"]}, "runs 4"),
        (OwnNet, {"layers": ["unused"]}, "runs 0"),
    ],
)
def test_refusals(make, arguments, words):
    with pytest.raises(UserError, match=words):
        expand(make(), **{"image_size": 32, **arguments})
