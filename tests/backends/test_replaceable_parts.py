"""A user's loss, optimiser, activation and combination, and clipping, against plain PyTorch."""

import copy
from dataclasses import replace
from pathlib import Path

import numpy as np
import paddle
import pytest
import torch
from helpers import TINY, assert_same_arrays, read_metrics
from stepping import ENGINES, IMAGES, PARTS, SMOOTH, TARGETS, start, weights_after
from torch.nn import functional as F

import ppcomo
from ppcomo.blueprints import parts
from ppcomo.blueprints.activations import ACTIVATIONS, IDENTITY, RELU, Activation
from ppcomo.config import load_config
from ppcomo.dissect.probe import Probe
from ppcomo.loss import LOSSES, Loss
from ppcomo.loss.cross_entropy import CELoss
from ppcomo.models.agreement import check_agreement
from ppcomo.models.frameworks import framework_of
from ppcomo.optimizer import OPTIMIZERS, Optimizer
from ppcomo.optimizer.sgd import Momentum
from ppcomo.utils.errors import UserError
from ppcomo.utils.user_code import import_file

NETWORK = {"Arch.activation": "{name: Leaky, slope: 0.2}", "Arch.combine": "SoftMaximum"}
ALL = NETWORK | {"Loss.Train": "[FocalLoss]", "Optimizer.name": "LiteralAdamW"}
each_engine = pytest.mark.parametrize("engine", ENGINES.values(), ids=ENGINES)


@pytest.fixture(autouse=True)
def own_parts():
    import_file(PARTS)


def cross_entropy(logits, targets):
    return F.cross_entropy(logits, targets, reduction="sum")


def plain_steps(optimizer, loss=cross_entropy, before_step=lambda model: None):
    """The starting weights, and those after five steps of a loop that knows nothing of ours."""
    model = start(ENGINES["torch"], *SMOOTH).model.train()
    get_weights = framework_of(model).get_weights
    initial, optimizer = get_weights(model), optimizer(model.parameters())
    for images, targets in zip(IMAGES, TARGETS, strict=True):
        optimizer.zero_grad()
        loss(model(torch.tensor(images)), torch.tensor(targets)).backward()
        before_step(model)
        optimizer.step()
    return initial, get_weights(model)


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.01, momentum=0.9, weight_decay=0.1)


def assert_trains_alike(reference, *overrides):
    initial, expected = reference
    found = weights_after(start(*SMOOTH, *overrides, weights=initial))
    for key, array in expected.items():
        if not key.endswith("_variance"):  # The frameworks estimate it differently.
            np.testing.assert_allclose(found[key], array, atol=2e-5, err_msg=key)
    usual = weights_after(start(*SMOOTH, weights=initial))
    assert np.abs(usual["head.fc.weight"] - found["head.fc.weight"]).max() > 2e-4


@pytest.mark.parametrize("more", ["Global.mirror_head=true", "Global.mirror_head=false"])
@each_engine
def test_a_loss(engine, more):
    def focal(logits, targets):
        p = logits.softmax(1)
        return -(targets * (1 - p) ** 3 * p.log()).sum()

    loss = "Loss.Train=[{FocalLoss: {gamma: 3}}]"
    assert_trains_alike(plain_steps(sgd, focal), engine, loss, more)


@pytest.mark.parametrize(
    ("name", "kind"), [("LiteralAdamW", torch.optim.AdamW), ("Adagrad", torch.optim.Adagrad)]
)
@each_engine
def test_an_optimiser(engine, name, kind):
    reference = plain_steps(lambda it: kind(it, 0.01, eps=1e-2, weight_decay=0.1))
    assert_trains_alike(reference, engine, f"Optimizer.name={name}")


@pytest.mark.parametrize("name", ["LiteralAdamW", "Delayed", "Adagrad"])
@each_engine
def test_an_optimisers_state_is_saved(engine, name):
    first, second = (start(engine, f"Optimizer.name={name}", "EMA.decay=0.5") for _ in range(2))
    weights_after(first, range(2))
    second.restore(*first.snapshot())
    assert_same_arrays(weights_after(second, range(2, 5)), weights_after(first, range(2, 5)))


@each_engine
def test_an_optimiser_may_keep_a_gradient(engine):
    plain = start(engine, "Optimizer.name=SGD", "Optimizer.regularizer=null")
    delayed = weights_after(start(engine, "Optimizer.name=Delayed"), range(2))
    key = "stem.0.conv.weight"
    np.testing.assert_allclose(delayed[key], weights_after(plain, [0])[key], atol=1e-7)


@each_engine
def test_clipping_all_gradients_as_one(engine):
    reference = plain_steps(
        sgd, before_step=lambda model: torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    )
    assert_trains_alike(reference, engine, "Optimizer.clip_global_norm=0.5")


@each_engine
def test_clipping_each_gradient_as_paddleclas_does(engine):
    model = start(ENGINES["stock"], *SMOOTH).model
    initial = framework_of(model).get_weights(model)
    optimizer = paddle.optimizer.Momentum(
        0.01, 0.9, model.parameters(), False, 0.1, paddle.nn.ClipGradByNorm(0.05)
    )
    model.train()
    for images, targets in zip(IMAGES, TARGETS, strict=True):
        optimizer.clear_grad()
        log_p = paddle.nn.functional.log_softmax(model(paddle.to_tensor(images)))
        (-paddle.to_tensor(targets) * log_p).sum().backward()
        optimizer.step()
    reference = initial, framework_of(model).get_weights(model)
    assert_trains_alike(reference, engine, "Optimizer.clip_norm=0.05")


@each_engine
def test_a_limit_that_is_not_reached_changes_nothing(engine):
    limits = "Optimizer.clip_norm=1e6", "Optimizer.clip_global_norm=1e6"
    assert_same_arrays(weights_after(start(engine, *limits)), weights_after(start(engine)))


def test_gradients_are_unscaled_before_they_are_clipped(monkeypatch):
    clipped = ENGINES["torch"], "Optimizer.clip_global_norm=0.5"
    backend = start(*clipped)
    backend._optimizer.scaler = torch.amp.GradScaler("cpu", 1024)
    assert_same_arrays(weights_after(backend), weights_after(start(*clipped)))


@pytest.mark.parametrize("name", ["VGG11_COMO", "SE_ResNet34_COMO", "WRN_28_10_COMO", "Xception"])
def test_an_activation_replaces_every_relu(name, monkeypatch):
    options = {"class_num": 3, "image_size": 16, "width": 4}
    model = ppcomo.build_model(name, activation={"name": "Leaky", "slope": 0.3}, **options)
    twin, plain = (
        ppcomo.build_model(name, backend="torch", activation=it, **options).eval()
        for it in ({"name": "Leaky", "slope": 0.3}, "ReLU")
    )
    for it in twin, plain:
        framework_of(it).set_weights(it, framework_of(model).get_weights(model))
    assert check_agreement(model, twin, IMAGES[0]) < 1e-5
    x = torch.tensor(IMAGES[0])
    found, with_relu = twin(x), plain(x)
    monkeypatch.setattr(F, "relu", lambda x, inplace=False: F.leaky_relu(x, 0.3))
    monkeypatch.setattr(torch.Tensor, "relu_", lambda x: F.leaky_relu(x, 0.3))
    assert torch.equal(found, plain(x))
    assert not torch.equal(found, with_relu)


def test_a_combination_gets_each_split():
    model = ppcomo.build_model("VGG11_COMO", width=4, splits=3, combine="SoftMaximum")
    layer, x = model.stage2[0], paddle.randn([2, 4, 8, 8])
    expected = np.log(sum(np.exp(it.numpy()) for it in layer.responses(x))).clip(0)
    np.testing.assert_allclose(layer(x).numpy(), expected, atol=1e-5)


@pytest.mark.parametrize(
    "settings", [NETWORK, {"Arch.activation": "Identity", "Arch.combine": "Max"}], ids=str
)
@each_engine
def test_the_engines_agree_on_such_a_network(engine, settings):
    settings = [f"{key}={value}" for key, value in settings.items()]
    reference = start(ENGINES["torch"], *SMOOTH, *settings)
    initial = reference.snapshot()[0]
    assert_trains_alike((initial, weights_after(reference)), engine, *settings)


def test_relu_is_still_an_argument():
    assert parts.Conv(3, 4, relu=False) == parts.Conv(3, 4, activation=IDENTITY)
    assert parts.Residual((), (), False) == parts.Residual((), relu=False) != parts.Residual(())
    assert copy.copy(parts.Como(3, 4, relu=True)).activation == RELU == parts.Relu()
    bare = parts.Conv(3, 4, relu=False)
    assert (bare.relu, replace(bare, relu=True).relu, replace(bare, stride=2).relu) == (0, 1, 0)
    x = paddle.randn([2, 3, 8, 8])
    assert ppcomo.COMO(3, 4)(x).min() < 0 == ppcomo.COMO(3, 4, relu=True)(x).min()


@pytest.mark.parametrize("model_format", ["paddle", "onnx"])
def test_a_run_with_all_of_them_trains_and_exports(cli, folders, model_format):
    result = cli("train", "--import", PARTS, "-c", TINY, o=ALL | {"Optimizer.clip_norm": 1}).ok()
    assert "FocalLoss: " in result.err
    assert "On stock Paddle" not in result.err
    assert read_metrics("run")[-1]["eval_top1"] == 1
    weights = {"Global.pretrained_model": "run/latest"}
    exported = cli("export_model", "-c", "run", "--format", model_format, o=weights)
    assert exported.json()["difference"] < 1e-4
    assert "paddle2onnx" not in exported.err


@pytest.mark.parametrize("key", ALL)
def test_other_code_for_a_part_is_another_run(cli, folders, monkeypatch, key):
    from ppcomo.utils import user_code

    Path("own_parts.py").write_text(PARTS.read_text())
    settings = {key: ALL[key], "Global.epochs": 1}
    cli("train", "--import", "own_parts.py", "-c", TINY, o=settings).ok()
    monkeypatch.setattr(user_code, "imported", [])
    monkeypatch.setattr(user_code, "sources", {})
    Path("own_parts.py").write_text(PARTS.read_text() + "EDITED = True\n")
    cli("train", "--import", "own_parts.py", "-c", TINY, o=settings).refused("own_parts.py")


@pytest.mark.parametrize("option", [{"activation": "Leaky"}, {"combine": "SoftMaximum"}], ids=str)
def test_weights_belong_to_their_functions_except_as_a_start(cli, folders, option):
    options = {"class_num": 3, "image_size": 16, "width": 4}
    usual, other = (ppcomo.build_model("ResNet18_COMO", **options, **it) for it in ({}, option))
    [(key, value)] = option.items()
    del usual.ppcomo_network[key]  # As 0.2.0 recorded it.
    for source, target in (other, ppcomo.build_model("ResNet18_COMO", **options)), (usual, other):
        ppcomo.save_weights(source, "w.pdparams")
        with pytest.raises(UserError, match=f"made with Arch.{key}"):
            ppcomo.load_weights(target, "w.pdparams")
    settings = {f"Arch.{key}": value, "Global.pretrained_model": "w", "Global.epochs": 1}
    assert f"another Arch.{key}" in cli("train", "-c", TINY, o=settings).ok().err


def test_an_unknown_part_points_to_import(cli):
    cli("train", "-c", TINY, o={"Arch.activation": "LeakyReLU"}).refused(
        "Arch.activation", "--import"
    )


@pytest.mark.parametrize(
    ("registry", "base", "members", "said"),
    [
        (OPTIMIZERS, Optimizer, {}, "should define `update`"),
        (OPTIMIZERS, Momentum, {"step": lambda self: None}, "should define `update`"),
        (LOSSES, CELoss, {}, "should define `__call__`"),
        (LOSSES, CELoss, dict.fromkeys(["targets", "forward"], lambda self: 0), "no `forward`"),
        (LOSSES, object, {"__call__": lambda self: 0}, "subclass of Loss"),
        (ACTIVATIONS, Activation, {"forward": lambda self, x: x}, "should define `__call__`"),
    ],
)
def test_a_class_that_would_not_run_is_refused(registry, base, members, said):
    with pytest.raises(UserError, match=said):
        registry.register(type("Mine", (base,), members | {"__module__": __name__}))


class Averaged(Loss):
    def __call__(self, logits, targets, xp):
        return -(targets * xp.log_softmax(logits)).mean()


class Silent(CELoss):
    def targets(self, shares):
        return shares * 0


class OnlyPaddle(Optimizer):
    def for_paddle(self, paddle, parameters):
        return paddle.optimizer.SGD(0.0, [it.weight for it in parameters])


@each_engine
def test_a_loss_that_averages_is_refused(engine, monkeypatch):
    monkeypatch.setitem(LOSSES.entries, "Averaged", Averaged)
    with pytest.raises(UserError, match="a loss for each image"):
        weights_after(start(engine, "Loss.Train=[Averaged]"))


def test_a_loss_that_only_shapes_the_targets_runs(cli, folders, monkeypatch):
    monkeypatch.setitem(LOSSES.entries, "Silent", Silent)
    cli("train", "-c", TINY, o={"Loss.Train": "[Silent]", "Global.epochs": 1}).ok()
    assert read_metrics("run")[0]["train_loss"] == 0


def test_an_optimiser_for_one_backend_is_refused_by_the_other(monkeypatch):
    monkeypatch.setitem(OPTIMIZERS.entries, "OnlyPaddle", OnlyPaddle)
    with pytest.raises(UserError, match="neither `update` nor `for_torch`"):
        start(ENGINES["torch"], "Optimizer.name=OnlyPaddle")


def test_a_setting_may_follow_a_bare_name():
    config = load_config(TINY, ["Arch.activation=Leaky", "Arch.activation.slope=0.5"])
    assert config.Arch.activation == {"name": "Leaky", "slope": 0.5}


def test_the_layer_takes_its_parts_by_name():
    layer, x = (
        ppcomo.COMO(3, 4, combine="SoftMaximum", activation="Leaky"),
        paddle.randn([2, 3, 8, 8]),
    )
    y = np.logaddexp(*(it.numpy() for it in layer.responses(x)))
    np.testing.assert_allclose(layer(x).numpy(), np.maximum(y, 0.1 * y), atol=1e-5)


def keeping(value):
    def update(self, parameter, lr, xp):
        parameter.state["slot"] = value
        return lr * parameter.weight.grad

    return update


@pytest.mark.parametrize(
    ("update", "said"),
    [
        *((keeping(it), r"state\['slot'\], which can't be saved") for it in (None, {}, [1], "a")),
        (lambda self, parameter, lr, xp: None, "should return the tensor"),
    ],
)
def test_a_slip_in_an_update_is_named_at_the_first_step(monkeypatch, update, said):
    kind = type("Mine", (Optimizer,), {"update": update, "__module__": __name__})
    monkeypatch.setitem(OPTIMIZERS.entries, "Mine", kind)
    with pytest.raises(UserError, match=said):
        weights_after(start("Optimizer.name=Mine"), [0])


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda self, z, t, xp: None, "a loss for each image"),
        (lambda self, z, t, xp: -t * xp.nn.functional.log_sigmoid(z), "numpy has no nn"),
        (lambda self, z, t, xp: -t * xp.log_softmax(z, 0), "the last axis"),
    ],
)
def test_a_slip_in_a_loss_is_named(cli, folders, monkeypatch, call, said):
    kind = type("Mine", (Loss,), {"__call__": call, "__module__": __name__})
    monkeypatch.setitem(LOSSES.entries, "Mine", kind)
    cli("train", "-c", TINY, o={"Loss.Train": "[Mine]"}).refused(said)


def test_no_split_wins_under_another_combination():
    assert len(Probe(start()).como_layers) == 3
    assert not Probe(start("Arch.combine=SoftMaximum")).como_layers
