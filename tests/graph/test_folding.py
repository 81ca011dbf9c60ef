import numpy as np
import paddle
import pytest
from edits import EDITS, with_every_layer
from helpers import randomise_norms
from paddle import nn
from paddle.nn import functional as F
from test_expand import as_if_trained, images

from ppcomo import build_model
from ppcomo.graph.folding import fold_batch_norms


def norms_after_folding(model, size=12):
    """How many are left. The function has to stay."""
    model.eval()
    before = model(images(size)).numpy()
    fold_batch_norms(model, (3, size, size))
    np.testing.assert_allclose(model(images(size)).numpy(), before, atol=1e-5)
    return sum(key.endswith("_variance") for key in model.state_dict())


@pytest.fixture(autouse=True)
def seeded():
    paddle.seed(0)


def test_folding_keeps_the_function_and_leaves_no_batch_norm():
    model = randomise_norms(build_model("ResNet18_COMO", class_num=7, image_size=16, width=4))
    assert norms_after_folding(model, 16) == norms_after_folding(model, 16) == 0
    assert not [key for key in model.state_dict() if ".bn." in key]


def test_other_libraries_networks():
    assert (
        norms_after_folding(as_if_trained(paddle.vision.models.mobilenet_v2(scale=0.25)), 32) == 0
    )
    theirs = pytest.importorskip("paddleclas").MobileNetV3_small_x0_35()
    assert norms_after_folding(as_if_trained(theirs), 32) == 0


@pytest.mark.parametrize("act", [None, "relu", "swish", "hard_swish", "sigmoid", "tanh"])
def test_a_batch_norms_activation_stays(act):
    conv = nn.Conv2D(3, 4, 3, padding=1, padding_mode="reflect")
    assert norms_after_folding(as_if_trained(nn.Sequential(conv, nn.BatchNorm(4, act)))) == 0


@pytest.mark.parametrize("name", EDITS)
def test_folding_keeps_an_edit(name, monkeypatch):
    monkeypatch.setattr(*EDITS[name])
    norms_after_folding(randomise_norms(with_every_layer(3, 7)))


def test_a_unit_with_a_spare_parameter_is_folded():
    model = with_every_layer(3, 7)
    unit = model.stem[0]
    unit.spare = unit.create_parameter([2])
    norms_after_folding(model)
    assert set(unit.state_dict()) == {"spare", "conv.weight", "conv.bias"}


class Wired(nn.Layer):
    def __init__(self, wiring=lambda m, x: m.bn(m.conv(x)) + m.other(x)):
        super().__init__()
        self.conv, self.other = nn.Conv2D(3, 3, 1), nn.Conv2D(3, 3, 1)
        self.bn, self.wiring = nn.BatchNorm2D(3), wiring
        self.unlisted = [self.bn]

    def forward(self, x):
        return self.wiring(self, x)


WIRINGS = {
    "run twice": (0, lambda m, x: m.bn(m.conv(m.bn(m.conv(x))))),
    "unlisted": (0, lambda m, x: m.unlisted[0](m.conv(x))),
    "changed in place after": (0, lambda m, x: F.relu_(m.bn(m.conv(x)))),
    "changed in place between": (1, lambda m, x: m.bn(F.relu_(m.conv(x)))),
    "another reader": (1, lambda m, x: m.bn(y := m.conv(x)) + y),
    "also the output": (1, lambda m, x: (m.bn(y := m.conv(x)), y)[1]),
    "shared convolution": (1, lambda m, x: m.bn(m.conv(x)) + m.conv(x)),
    "shared batch norm": (1, lambda m, x: m.bn(m.conv(x)) + m.bn(m.other(x))),
    "borrowed filters": (1, lambda m, x: m.bn(m.conv(x)) + F.conv2d(x, 2 * m.conv.weight)),
    "borrowed statistics": (1, lambda m, x: m.bn(m.conv(x)) * m.bn._variance.mean()),
    "a branch on the data": (1, lambda m, x: m.bn(m.conv(x)) if x.max() < 99 else m.conv(x)),
    "a branch on the batch": (1, lambda m, x: m.bn(m.conv(x)) if x.shape[0] < 99 else m.conv(x)),
}


@pytest.mark.parametrize("name", WIRINGS)
def test_only_what_the_graph_shows_to_be_safe_is_folded(name):
    left, wiring = WIRINGS[name]
    assert norms_after_folding(as_if_trained(Wired(wiring))) == left


@pytest.mark.parametrize(
    "change",
    [
        lambda m: setattr(m.other, "weight", m.conv.weight),
        lambda m: nn.utils.weight_norm(m.conv),
        lambda m: m.conv.register_forward_post_hook(lambda *_: None),
        lambda m: m.bn.register_forward_post_hook(lambda _, __, y: y.abs()),
        lambda m: setattr(m.conv, "forward", lambda x: F.conv2d(x, m.conv.weight)),
        lambda m: setattr(m, "bn", nn.BatchNorm(3, trainable_statistics=True)),
        lambda m: setattr(m, "bn", nn.BatchNorm2D(3, use_global_stats=False)),
    ],
    ids=["tied", "weight norm", "hook", "hook on norm", "forward", "uses batch", "uses batch too"],
)
def test_a_changed_pair_is_left_alone(change):
    model = as_if_trained(Wired())
    change(model)
    assert norms_after_folding(model) == 1
