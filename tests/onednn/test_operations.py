"""Each operation that has a kernel, and random networks of them, against stock Paddle."""

import numpy as np
import paddle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from paddle import nn
from paddle.nn import functional as F
from test_tuned_layers import assert_like_stock, images, needs_bf16, observe

from ppcomo import onednn
from ppcomo.graph.nodes import ELEMENTWISE


class Between(nn.Layer):
    """`step` gets a batch-normed map of 12 channels, and this layer's parameters."""

    def __init__(self, step):
        super().__init__()
        self.step, self.conv, self.bn = (
            step,
            nn.Conv2D(6, 12, 1, bias_attr=False),
            nn.BatchNorm2D(12),
        )
        for name, shape in {"one": [1], "each": [12, 1, 1], "slopes": [12]}.items():
            initial = nn.initializer.Uniform(0.5, 1.5)
            setattr(self, name, self.create_parameter(shape, default_initializer=initial))

    def forward(self, x):
        return self.step(self.bn(self.conv(x)) * 3, self)


def shuffled(x, _):
    _, _, height, width = x.shape
    by_group = x.reshape([0, 3, 4, height, width]).transpose([0, 2, 1, 3, 4])
    return by_group.reshape([-1, 12, height, width])


def drop_path(x, _):
    kept = paddle.floor(0.7 + paddle.rand([paddle.shape(x)[0], 1, 1, 1]))
    return x.divide(paddle.to_tensor(0.7)) * kept


ACTIVATIONS = "relu relu6 hardswish hardsigmoid hardtanh swish silu sigmoid tanh gelu leaky_relu"
STEPS = {
    **{name: lambda x, _, name=name: getattr(F, name)(x) for name in ACTIVATIONS.split()},
    "prelu": lambda x, p: F.prelu(x, p.slopes),
    "exp and log": lambda x, _: (x.exp() + 1).log() + x.abs().log1p() + (x * x + 1).sqrt(),
    "logaddexp": lambda x, _: paddle.logaddexp(*x.chunk(2, 1)),
    "numbers": lambda x, _: (1 - x) / 3 + 2 / (2 + x * x) - 0.5 + paddle.scale(-x, 2.0, 1.0),
    "minimum": lambda x, _: paddle.minimum(*x.split(2, 1)).clip(-1, 2),
    "quotient": lambda x, _: x[:, :6] / (1 + x[:, 6:].abs()),
    "add_n": lambda x, _: paddle.add_n(x.split(3, 1)),
    "a learned number": lambda x, p: p.one * x + p.one,
    "a number for each channel": lambda x, p: (x - p.each) / p.each,
    "gate": lambda x, _: x * F.hardsigmoid(x.mean([2, 3], keepdim=True)),
    "detach": lambda x, _: x * x.detach() + x.clone(),
    "drop path": drop_path,
    "dropout": lambda x, p: F.dropout(x, 0.3, training=p.training, mode="downscale_in_infer"),
    "dropout2d": lambda x, p: F.dropout2d(x, 0.3, training=p.training),
    "concat": lambda x, _: F.relu(paddle.concat([x, x[:, 3:8] * 2, F.sigmoid(x)], 1))[:, 5:20],
    "many parts": lambda x, _: paddle.concat(x.split(12, 1)[::-1], 1),
    "uneven split": lambda x, _: x.split([2, -1, 3], 1)[1],
    "shuffle": shuffled,
    "channel_shuffle": lambda x, _: F.channel_shuffle(x, 4)[:, 1:],
    "flatten": lambda x, _: F.relu(x.flatten(1)[:, 100:300]),
    "another size": lambda x, _: F.max_pool2d(x.reshape([0, 0, 9, 11]), 2),
    "another batch": lambda x, _: F.avg_pool2d(x.reshape([-1, 4, 11, 9]), 2),
    "vectors": lambda x, _: F.adaptive_avg_pool2d(x, 1).squeeze([2, 3]).unsqueeze(-1) * 2,
    "adaptive pool": lambda x, _: F.adaptive_avg_pool2d(x, [11, 3]),
    "same pool": lambda x, _: F.avg_pool2d(x, 2, 2, "SAME") + F.max_pool2d(x, 3, 2, "SAME"),
    "counted padding": lambda x, _: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, exclusive=False),
    "sparse pool": lambda x, _: F.max_pool2d(x, 2, 3) + F.avg_pool2d(x, 2, 3),
    "wide pool": lambda x, _: F.max_pool2d(x, 9, 1, 4),
    "crop": lambda x, _: x[:, :, 1:, 2:-3],
}
ON_STOCK = {
    "another norm": lambda x, _: F.local_response_norm(x, 3),
    "in place": lambda x, _: F.relu_(x) + x,
    "assignment": lambda x, _: (x.__setitem__((slice(None), 0), 1.0), x * x)[1],
    "a gate for each pixel": lambda x, _: x * F.sigmoid(x[:, :1]),
    "some images": lambda x, _: paddle.concat([x[1:], x]),
    "transpose": lambda x, _: F.max_pool2d(x.transpose([0, 2, 3, 1]), 2),
    "float64": lambda x, _: F.max_pool2d(x.astype("float64"), 2).astype("float32"),
    "a value decides": lambda x, _: x.tanh() if x.mean() > -9 else x,
    "one number": lambda x, _: x.flatten()[5:7],
}


@pytest.fixture(autouse=True)
def seeded():
    paddle.seed(0)


@pytest.mark.parametrize("name", STEPS)
def test_operation(name, caplog):
    assert_like_stock(Between(STEPS[name]), images())
    assert not caplog.messages


@pytest.mark.parametrize("name", ON_STOCK)
def test_operation_without_a_kernel(name, caplog):
    assert_like_stock(Between(ON_STOCK[name]), images())
    assert len(caplog.messages) == 1


def test_every_elementwise_operation_has_a_rule():
    from ppcomo.onednn.elementwise import _RULES  # It needs llvmlite.

    assert {*_RULES, "identity", "detach"} == ELEMENTWISE


def unary(function, numbers):
    """The tuned and the stock results and gradients. A pool of one pixel starts the graph."""
    layer, found = nn.Identity(), []
    layer.forward = lambda x: function(F.max_pool2d(x, 1))
    for run in (onednn.TunedNetwork(layer), layer):
        x = paddle.to_tensor(np.reshape(numbers, (1, -1, 1, 1)), "float32", stop_gradient=False)
        y = run(x) if run is not layer else function(x)
        y.backward()
        found.append((y.numpy().ravel(), x.grad.numpy().ravel()))
    return found


@pytest.mark.parametrize("name", ["exp", "log"])
def test_exp_and_log_over_the_whole_range(name):
    wide = np.geomspace(1e-44, 3e38, 3000)
    numbers = np.float32([*np.linspace(-110, 90, 3000), *wide, 0, np.inf, -np.inf, np.nan])
    (found, _), _ = unary(getattr(paddle, name), numbers)
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(numbers.astype("float64")).astype("float32")
    np.testing.assert_allclose(found, expected, rtol=3e-7, atol=3e-45)


@pytest.mark.parametrize("name", ACTIVATIONS.split())
def test_an_activation_at_its_corners_and_far_out(name):
    numbers = [-80, -6, -1, -0.0, 0, 1, 6, 80, 1e4, np.nan]
    numbers += [-3, 3] * (name != "hardsigmoid")  # Its slope is rounded, and so are its corners.
    tuned, stock = unary(getattr(F, name), numbers)
    known = ~np.isnan(numbers)
    for found, expected in zip(tuned, stock, strict=True):
        np.testing.assert_allclose(found[known], expected[known], rtol=1e-5, atol=1e-6)
    assert np.isnan(tuned[0][~known]).all()


def test_tanh_keeps_the_digits_of_small_numbers():
    numbers = np.geomspace(1e-30, 20, 3000) * np.resize([1, -1], 3000)
    (found, _), _ = unary(paddle.tanh, numbers)
    np.testing.assert_allclose(found, np.tanh(numbers), rtol=5e-6)


CORNERS = {
    "clip": lambda x: x.clip(-1, 2),
    "clip from below": lambda x: x.clip(min=0),
    "clip to one number": lambda x: x.clip(2, 2),
    "prelu": lambda x: F.prelu(x, paddle.to_tensor([0.1])),
    "hardsigmoid": lambda x: F.hardsigmoid(x, 0.25),
    "abs": paddle.abs,
}
if paddle.__version__ > "3":  # Paddle 2 gives a tie to one side, and the kernels share it.
    CORNERS["maximum"] = lambda x: paddle.maximum(x, 2 * x + 1)
    CORNERS["minimum"] = lambda x: paddle.minimum(x, 2 * x + 1)


@pytest.mark.parametrize("name", CORNERS)
def test_the_gradient_at_a_corner_is_that_of_the_installed_paddle(name):
    tuned, stock = unary(CORNERS[name], [-3, -2, -1, -0.0, 0, 1, 2, 3])
    np.testing.assert_allclose(tuned, stock, rtol=1e-6)


CONVOLUTIONS = {
    **{
        f"depthwise {k} by {stride}": lambda c, k=k, stride=stride: nn.Conv2D(
            c, c, k, stride, k // 2, groups=c
        )
        for k in (3, 5, 7)
        for stride in (1, 2)
    },
    "uneven depthwise": lambda c: nn.Conv2D(c, c, [2, 5], [1, 2], [0, 1, 3, 0], groups=c),
    "same depthwise": lambda c: nn.Conv2D(c, c, 4, 2, "SAME", groups=c),
    "three filters each": lambda c: nn.Conv2D(c, 3 * c, 3, 2, 1, groups=c),
    "dilated depthwise": lambda c: nn.Conv2D(c, c, 3, padding=2, dilation=2, groups=c),
    "pointwise": lambda c: nn.Conv2D(c, 131, 1),
    "strided pointwise": lambda c: nn.Conv2D(c, 21, 1, [2, 3]),
    "strided pointwise groups": lambda c: nn.Sequential(
        nn.Conv2D(c, 6, 1), nn.Conv2D(6, 8, 1, 2, groups=2)
    ),
    "padded pointwise": lambda c: nn.Conv2D(c, 8, 1, padding=1),
    "5 x 5": lambda c: nn.Conv2D(c, 16, 5, padding=2),
    "same": lambda c: nn.Conv2D(c, 16, 4, 2, "SAME"),
}


def around(convolution, channels=37):
    first = nn.Conv2D(6, channels, 1, bias_attr=False)
    return nn.Sequential(first, nn.BatchNorm2D(channels), nn.Hardswish(), convolution(channels))


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution(name, caplog):
    for shape in [(3, 6, 11, 9), (1, 6, 2, 31), (2, 6, 16, 14)]:
        assert_like_stock(around(CONVOLUTIONS[name]), images(*shape))
    assert not caplog.messages


def test_maps_that_are_stored_past_the_caches(monkeypatch):
    monkeypatch.setattr("ppcomo.onednn.fusion.STREAMED_NUMBERS", 0)
    model = around(lambda it: nn.Conv2D(it, it, 3, 2, 1, groups=it), channels=48)
    assert_like_stock(model, images(3, 6, 11, 9))


@needs_bf16
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution_in_bfloat16(name):
    model, twin = around(CONVOLUTIONS[name]), around(CONVOLUTIONS[name])
    for it in (model, twin):
        it[2] = nn.Tanh()  # Smooth, so that rounding tips nothing over.
    twin.set_state_dict(model.state_dict())
    tuned = observe(model, onednn.TunedNetwork(model, "bfloat16"), images())
    for key, expected in observe(twin, twin, images()).items():
        assert np.linalg.norm(tuned[key] - expected) <= 0.02 * np.linalg.norm(expected), key


class Wired(nn.Layer):
    """Each step reads two earlier maps. All that are left unread are added up at the end."""

    def __init__(self, steps, width):
        super().__init__()
        self.steps, self.stem = steps, nn.Conv2D(6, width, 1)
        makers = {
            "pointwise": lambda: nn.Conv2D(width, width, 1),
            "depthwise": lambda: nn.Conv2D(width, width, 3, padding=1, groups=width),
            "dense": lambda: nn.Conv2D(width, width, 3, padding=1),
            "joined": lambda: nn.Conv2D(2 * width, width, 1),
            "norm": lambda: nn.BatchNorm2D(width),
            "pool": lambda: nn.AvgPool2D(3, 1, 1),
        }
        self.parts = nn.LayerList(makers.get(kind, nn.Tanh)() for kind, *_ in steps)
        for part, (*_, frozen) in zip(self.parts, steps, strict=True):
            for parameter in part.parameters() if frozen else ():
                parameter.stop_gradient, part.training = True, False

    def forward(self, x):
        maps, unread = [self.stem(x)], {0}
        for part, (kind, *sources, _) in zip(self.parts, self.steps, strict=True):
            sources = [max(len(maps) - it, 0) for it in sources]
            a, b = (maps[it] for it in sources)
            half = a.shape[1] // 2
            merges = {
                "joined": lambda a=a, b=b: paddle.concat([a, b], 1),
                "sum": lambda a=a, b=b: a + b,
                "gate": lambda a=a, b=b: a * F.sigmoid(b.mean([2, 3], keepdim=True)),
                "swap": lambda a=a, b=b, h=half: paddle.concat([a[:, h:], b[:, :h]], 1),
                "shuffle": lambda a=a: F.channel_shuffle(a, 2),
            }
            merged = merges.get(kind, lambda a=a: a)()
            maps.append(merged if kind in ("sum", "swap") else part(merged))
            unread = unread - {sources[0]} | {len(maps) - 1}
        return sum(maps[it] for it in unread)


KINDS = "pointwise depthwise dense joined norm pool tanh sum gate swap shuffle"
STEP = st.tuples(
    st.sampled_from(KINDS.split()), st.integers(1, 2), st.integers(1, 4), st.booleans()
)


def check_wiring(steps, width, batch):
    paddle.seed(0)
    assert_like_stock(Wired(steps, width), images(batch), tolerance=1e-3)


WIRINGS = st.lists(STEP, min_size=3, max_size=14), st.sampled_from([6, 16]), st.integers(1, 3)
test_random_networks = settings(max_examples=12)(given(*WIRINGS)(check_wiring))


@pytest.mark.full
@settings(max_examples=150)
@given(*WIRINGS)
def test_many_random_networks(steps, width, batch):
    check_wiring(steps, width, batch)
