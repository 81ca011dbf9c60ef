"""What a training loop relies on: repeatability, NaN, caches, the optimiser and threads."""

import gc
import os
import re
import subprocess
import sys
import tracemalloc

import numpy as np
import paddle
import pytest

from ppcomo import UserError, load_weights, onednn, save_weights
from ppcomo.arch import build
from ppcomo.blueprints.parts import Como, Conv, Head, Norm, Pool, Residual
from ppcomo.onednn.buffer import Buffer

DTYPES = ["float32", "bfloat16"] if onednn.supports_bf16() else ["float32"]


def network():
    paddle.seed(0)
    block = Residual([Conv(16, 16), Conv(16, 16, relu=False)])
    return build(
        [Conv(3, 16), block, Pool("max", 2, 2), Como(16, 8, stride=2), Norm(8), Head(8, 5)]
    )


def images(batch=6):
    nhwc = np.random.default_rng(0).normal(size=(batch, 16, 16, 3))
    return nhwc.astype("float32").transpose(0, 3, 1, 2)


def trainable(model):
    return [it for it in model.parameters() if not it.stop_gradient]


def train(net, steps):
    parameters = trainable(net.model)
    optimiser = onednn.MomentumSGD(parameters, 0.9, False, [1e-3] * len(parameters))
    losses = []
    for _ in range(steps):
        loss = paddle.nn.functional.cross_entropy(net(images()), paddle.arange(6) % 5)
        loss.backward()
        optimiser.step(0.1)
        optimiser.clear_grad()
        losses.append(float(loss))
    return losses


@pytest.mark.parametrize("dtype", DTYPES)
def test_training_learns_and_repeats_exactly(dtype):
    first, second = (onednn.TunedNetwork(network(), dtype) for _ in range(2))
    losses = train(first, 30)
    assert losses[-1] < losses[0] / 4
    assert train(second, 30) == losses
    for a, b in zip(first.model.parameters(), second.model.parameters(), strict=True):
        assert np.array_equal(a.numpy(), b.numpy())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("where", ["pixel", "first split", "last split"])
def test_nan_reaches_the_logits(where, training, dtype):
    model, x = network(), images()
    if where == "pixel":
        x[0, 1, 7, 7] = np.nan
    else:
        weight = model[3].conv.weight.numpy()
        weight[0 if where == "first split" else -1, 0, 1, 1] = np.nan
        model[3].conv.weight.set_value(weight)
    if not training:
        model.eval()
    with paddle.set_grad_enabled(training):
        assert np.isnan(onednn.TunedNetwork(model, dtype)(x).numpy()[0]).all()


def test_gradients_accumulate():
    net = onednn.TunedNetwork(network())
    net(images()).square().sum().backward()
    once = [it.grad.numpy() for it in trainable(net.model)]
    net(images()).square().sum().backward()
    for parameter, gradient in zip(trainable(net.model), once, strict=True):
        assert np.array_equal(parameter.grad.numpy(), 2 * gradient)


def test_a_second_backward_is_refused():
    loss = onednn.TunedNetwork(network())(images()).sum()
    loss.backward(retain_graph=True)
    with pytest.raises(Exception, match="one backward pass"):
        loss.backward()


def test_a_second_backward_from_another_output_is_refused():
    model = build([Como(3, 4)])
    model[0].forward = model[0].responses
    first, second = onednn.TunedNetwork(model)(images())
    first.sum().backward(retain_graph=True)
    with pytest.raises(Exception, match="one backward pass"):
        second.sum().backward()


def test_second_derivatives_are_refused():
    model = network()
    loss = onednn.TunedNetwork(model)(images()).square().sum()
    with pytest.raises(Exception, match="no second derivatives"):
        paddle.grad(loss, trainable(model), create_graph=True)


def test_evaluation_follows_the_weights():
    model = network()
    net = onednn.TunedNetwork(model)

    def assert_current(batch):
        model.eval()
        with paddle.no_grad():
            stock = model(paddle.to_tensor(np.ascontiguousarray(images(batch))))
            np.testing.assert_allclose(net(images(batch)).numpy(), stock.numpy(), atol=1e-4)

    assert_current(6)
    model[0].conv.weight.set_value(-model[0].conv.weight)
    net.weights_changed()
    assert_current(6)
    model.train()
    train(net, 2)
    assert_current(6)
    assert_current(1)


def step_of(make):
    def step(model):
        optimiser = make(trainable(model))
        model(paddle.to_tensor(np.ascontiguousarray(images()))).sum().backward()
        optimiser.step(*[0.01] * isinstance(optimiser, onednn.MomentumSGD))

    return step


def other_weights():
    other = network()
    for it in other.parameters():
        it.set_value(it * paddle.uniform(it.shape, min=0.5, max=1.5))
    return other


def load(model):
    save_weights(other_weights(), "other.pdparams")
    load_weights(model, "other.pdparams")


def one_weight(model):
    model[3].conv.weight[-1, -1, -1, -1] = 5


CHANGES = {
    "load_weights": load,
    "set_state_dict": lambda model: model.set_state_dict(other_weights().state_dict()),
    "Adam": step_of(lambda it: paddle.optimizer.Adam(0.01, parameters=it)),
    "MomentumSGD": step_of(lambda it: onednn.MomentumSGD(it, 0.9, False, [0] * len(it))),
    "one weight": one_weight,
    "signs": lambda model: model[0].conv.weight.scale_(-1),
    "order": lambda model: model[0].conv.weight.set_value(model[0].conv.weight.flip(0)),
    "mean": lambda model: model[0].bn._mean.add_(paddle.ones([16])),
    "variance": lambda model: model[0].bn._variance.scale_(4),
    "epsilon": lambda model: setattr(model[0].bn, "_epsilon", 1.0),
    "parameter": lambda model: setattr(model[0].conv, "weight", other_weights()[0].conv.weight),
}


@pytest.mark.parametrize("name", CHANGES)
def test_evaluation_notices_changed_weights(name):
    model = network()
    model.eval()
    net, x = onednn.TunedNetwork(model), paddle.to_tensor(np.ascontiguousarray(images()))
    with paddle.no_grad():
        before = net(x).numpy()
    with paddle.set_grad_enabled(name in ("Adam", "MomentumSGD")):
        CHANGES[name](model)
    with paddle.no_grad():
        assert np.abs(model(x).numpy() - before).max() > 1e-4
        np.testing.assert_allclose(net(x).numpy(), model(x).numpy(), atol=1e-5)


def test_unchanged_weights_are_folded_once():
    model = network()
    model.eval()
    net = onednn.TunedNetwork(model)
    with paddle.no_grad():
        net(images())
        first = dict(net._executor.folded)
        net(images())
    assert len(first) == 4
    assert all(net._executor.folded[key].weights is it.weights for key, it in first.items())
    model.train()
    net(images())
    assert not net._executor.folded


@pytest.mark.parametrize("size", [1, 16, 45, 1000])
def test_a_checksum_depends_on_each_number(size):
    from ppcomo.onednn.kernels.elementwise import checksum  # It needs llvmlite.

    arrays = [np.zeros(size), *np.eye(size), *np.eye(size) * 1e-45, *-np.eye(size)]
    assert len({checksum(Buffer.of_array(it)) for it in arrays}) == len(arrays)


def test_statistics_are_refreshed_in_a_model_that_evaluates():
    x, outputs = paddle.to_tensor(np.ascontiguousarray(images())), []
    for wrap in (onednn.TunedNetwork, lambda model: model):
        model = network()
        model.eval()
        run = wrap(model)
        model[-1].fc.weight = model.create_parameter([8, 10])
        model[-1].fc.bias = model.create_parameter([10], is_bias=True)
        with paddle.no_grad():
            run(x)
            for norm in model.sublayers():
                if isinstance(norm, paddle.nn.BatchNorm2D):
                    norm.training, norm._momentum = True, 0.0
            run(x)
            model.eval()
            outputs.append(run(x).numpy())
    assert outputs[0].shape == (6, 10)
    np.testing.assert_allclose(*outputs, atol=1e-4)


def test_steps_leave_no_memory_behind():
    net = onednn.TunedNetwork(network())
    train(net, 1)
    gc.disable()
    tracemalloc.start()
    try:
        train(net, 5)
        for _ in range(5):
            net(images())
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        gc.enable()
    assert held < 6 * 16 * 16 * 16 * 4  # one map


@pytest.mark.parametrize(
    "part",
    [Conv(4, 8), Conv(3, 8, 19, padding=0), Norm(4), Head(4, 2), Residual(Conv(3, 8, relu=False))],
)
def test_mismatched_shapes_get_paddles_own_error(part):
    model = build(part)
    with pytest.raises(Exception, match=r"shape|dim") as stock:
        model(paddle.to_tensor(images()))
    with pytest.raises(stock.type, match=re.escape(str(stock.value)[:60])):
        onednn.TunedNetwork(model)(images())


def test_other_processors_get_a_reason(monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    assert "aarch64" in onednn.unavailable_reason.__wrapped__()


def test_unknown_precision_is_refused():
    with pytest.raises(UserError, match="not float16"):
        onednn.TunedNetwork(network(), "float16")


def test_momentum_refuses_other_precisions():
    with pytest.raises(UserError, match="float32"):
        onednn.MomentumSGD([paddle.create_parameter([3], "float64")], 0.9, False, [0])


@pytest.mark.parametrize("own_rate", [1.0, 0.3])
@pytest.mark.parametrize("nesterov", [False, True])
def test_momentum_equals_paddles(nesterov, own_rate):
    rng = np.random.default_rng(0)
    start = rng.normal(size=(7, 11)).astype("float32")
    ours, theirs, unused = (paddle.create_parameter(start.shape, "float32") for _ in range(3))
    for parameter in (ours, theirs, unused):
        parameter.set_value(start)
        parameter.optimize_attr["learning_rate"] = own_rate
    tuned = onednn.MomentumSGD([ours, unused], 0.9, nesterov, [0.01, 0.01])
    stock = paddle.optimizer.Momentum(0.1, 0.9, [theirs], nesterov, weight_decay=0.01)
    for _ in range(3):
        (ours.sin() + theirs.sin()).sum().backward()
        tuned.step(0.1)
        stock.step()
        tuned.clear_grad()
        stock.clear_grad()
        tuned.velocities = [it.copy() for it in tuned.velocities]
    np.testing.assert_allclose(ours.numpy(), theirs.numpy(), atol=1e-6)
    assert np.array_equal(unused.numpy(), start)


@pytest.mark.parametrize("imports", ["paddle, torch", "torch, paddle"])
def test_onednn_obeys_set_threads_whatever_came_first(imports):
    pytest.importorskip("torch")
    script = f"""
import {imports}, numpy
from ppcomo import onednn
from ppcomo.arch.layers import ConvNormAct
onednn.set_threads(3)
onednn.TunedNetwork(ConvNormAct(3, 4))(numpy.ones((2, 3, 4, 4), "float32"))
print(onednn.describe())
"""
    environment = os.environ | {"ONEDNN_VERBOSE": "1"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert "nthr:3" in output
    assert output.strip().endswith(", 3 threads")
