"""Mirrored images train outputs of their own, and the saved network knows nothing of it."""

import copy
import logging

import numpy as np
import pytest
import torch
from helpers import assert_same_arrays
from stepping import ENGINES, IMAGES, TARGETS, network_of, start, weights_after

from ppcomo import onednn
from ppcomo.models.frameworks import framework_of
from ppcomo.utils.errors import RunError

ON = "Global.mirror_head=true"
SOME = np.random.default_rng(1).random((5, 16)) < 0.5
HEAD = "head.fc.weight", "head.fc.bias"
SETTINGS = [
    ["EMA.decay=0.5", "Global.update_freq=2"],
    ["Optimizer.name=Muon", "Global.freeze=[stem]"],
    ["Optimizer.name=Adam", "Optimizer.epsilon=1e-2", "EMA.decay=0.5"],
]
each_engine = pytest.mark.parametrize("engine", ENGINES.values(), ids=ENGINES)


def assert_close(ours, theirs, atol):
    assert ours.keys() == theirs.keys()
    for key, array in ours.items():
        np.testing.assert_allclose(array, theirs[key], atol=atol, err_msg=key)


def two_heads(model):
    """Five steps of the idea in plain PyTorch: the weights, the second head, the last logits."""
    first, model.head.fc = model.head.fc, torch.nn.Identity()
    second = copy.deepcopy(first)
    parameters = [it for part in (model, first, second) for it in part.parameters()]
    sgd = torch.optim.SGD(parameters, 0.01, momentum=0.9, weight_decay=0.1)
    for images, targets, mirrored in zip(IMAGES, TARGETS, SOME, strict=True):
        features = model.train()(torch.tensor(images))
        pairs = zip(features, mirrored, strict=True)
        logits = torch.stack([(second if flipped else first)(it) for it, flipped in pairs])
        sgd.zero_grad()
        (-(torch.tensor(targets) * logits.log_softmax(1)).sum()).backward()
        sgd.step()
    model.head.fc = first
    get_weights = framework_of(model).get_weights
    return get_weights(model), get_weights(second), logits.detach().numpy()


@each_engine
def test_steps_equal_a_literal_network_with_two_heads(engine):
    reference = start(ENGINES["torch"])
    backend = start(engine, ON, weights=reference.snapshot()[0])
    weights, second, logits = two_heads(reference.model)
    weights_after(backend, range(4), SOME)
    found = backend.to_numpy(backend.step(IMAGES[4], TARGETS[4], 0.01, 4, SOME[4]))
    np.testing.assert_allclose(found, logits, atol=1e-4)
    saved, state = backend.snapshot()
    for key, array in weights.items():
        if not key.endswith("_variance"):  # The frameworks estimate it differently.
            np.testing.assert_allclose(saved[key], array, atol=2e-5, err_msg=key)
    for key, array in second.items():
        np.testing.assert_allclose(state[f"mirrored/head.fc.{key}"], array, atol=2e-5)
    assert np.abs(second["weight"] - weights["head.fc.weight"]).max() > 1e-3


@pytest.mark.parametrize("settings", SETTINGS, ids=" ".join)
@each_engine
def test_each_half_alone_trains_as_a_plain_head(engine, settings):
    plain = start(engine, *settings)
    initial, expected = plain.snapshot()[0], weights_after(plain, range(2))
    backend = start(engine, ON, *settings)
    assert_same_arrays(backend.snapshot()[0], initial)
    assert_close(weights_after(backend, range(2)), expected, 1e-5)
    backend = start(engine, ON, *settings)
    found = weights_after(backend, range(2), np.ones_like(SOME))
    second = {key: backend.snapshot()[1][f"mirrored/{key}"] for key in HEAD}
    assert_close(found | second, expected, 1e-5)


@pytest.mark.parametrize("settings", SETTINGS, ids=" ".join)
@each_engine
def test_a_snapshot_predicts_alike_and_carries_on_exactly(engine, settings):
    first, second = (start(engine, ON, *settings) for _ in range(2))
    plain = start(engine, weights=weights_after(first, range(2), SOME))
    np.testing.assert_allclose(first.predict(IMAGES[0]), plain.predict(IMAGES[0]), atol=1e-6)
    second.restore(*first.snapshot())
    for backend in first, second:
        weights_after(backend, range(2, 5), SOME)
    for ours, theirs in zip(first.snapshot(), second.snapshot(), strict=True):
        assert_same_arrays(ours, theirs)


def test_bfloat16_keeps_the_head():
    if onednn.unavailable_reason() or not onednn.supports_bf16():
        pytest.skip("this processor has no bfloat16")
    initial, errors, key = start().snapshot()[0], {}, "mirrored/head.fc.weight"
    for name in ("tuned", "torch"):
        amp = [], ["AMP={use_amp: true, use_fp16_test: true}"]
        full, half = (start(ENGINES[name], ON, *it, weights=initial) for it in amp)
        before = full.snapshot()[1]
        for backend in full, half:
            weights_after(backend, [0], SOME)
        step, error = (it[key] - full.snapshot()[1][key] for it in (before, half.snapshot()[1]))
        errors[name] = np.linalg.norm(error) / np.linalg.norm(step)
    assert 0 < errors["tuned"] < 1.5 * errors["torch"] < 0.06


@pytest.mark.full
def test_a_compiled_step_equals_an_eager_one():
    compiled = "Global.to_static=true", "DataLoader.Train.sampler.batch_size=16"
    results = [
        weights_after(start(ENGINES["torch"], ON, *it), mirrored=SOME) for it in ((), compiled)
    ]
    assert_close(*results, 1e-4)


@each_engine
def test_a_frozen_head_is_left_alone(engine, caplog):
    with caplog.at_level(logging.INFO, "ppcomo"):
        backend = start(engine, ON, "Global.freeze=[head]")
    assert backend.mirror_head is None
    assert "not mirrored" in caplog.text
    assert_same_arrays(weights_after(backend), weights_after(start(engine, "Global.freeze=[head]")))
    with pytest.raises(ValueError, match="no mirror head"):
        weights_after(backend, [0], SOME)
    with pytest.raises(RunError, match="mirror head"):
        backend.restore(*start(engine, ON).snapshot())


def pooled(images):
    return images.reshape([len(images), 12, -1]).mean(2)


def ending_in(last):
    return lambda xp: network_of(
        xp,
        lambda self, x: last(self, self.fc(self.body(pooled(x))), xp),
        body=xp.nn.Linear(12, 8),
        fc=xp.nn.Linear(8, 3),
    )


def head_comes_first(xp):
    layers = {"fc": xp.nn.Linear(3, 3), "body": xp.nn.Linear(12, 3)}
    return network_of(xp, lambda self, x: self.fc(self.body(pooled(x))), **layers)


def head_has_two_names(xp):
    model = ending_in(lambda self, y, xp: y)(xp)
    model.classifier = xp.nn.Sequential(model.fc)
    return model


def head_has_no_bias(xp):
    return network_of(
        xp,
        lambda self, x: self.fc(pooled(x)),
        fc=xp.nn.Linear(12, 3, **{"bias" if xp is torch else "bias_attr": False}),
    )


def caches_a_tensor(xp):
    def scaled(self, y, xp):
        if not hasattr(self, "temperature"):
            self.temperature = xp.ones([1]) * 2
        return y * self.temperature

    return ending_in(scaled)(xp)


@pytest.mark.parametrize(
    "network", [head_comes_first, head_has_two_names, head_has_no_bias, caches_a_tensor]
)
@each_engine
def test_a_users_linear_head_is_found(engine, network):
    backend = start(engine, ON, "EMA.decay=0.5", network=network)
    assert "fc.weight" in backend.mirror_head.keys
    plain = start(engine, network=network, weights=weights_after(backend, mirrored=SOME))
    np.testing.assert_allclose(backend.predict(IMAGES[0]), plain.predict(IMAGES[0]), atol=1e-6)


def no_linear_layer(xp):
    conv = (xp.nn.Conv2d if xp is torch else xp.nn.Conv2D)(3, 3, 1)
    return network_of(xp, lambda self, x: self.conv(x).mean([2, 3]), conv=conv)


def normalised_from_zero(xp):
    model = ending_in(lambda self, y, xp: y / ((y * y).sum(1).reshape([-1, 1]) + 1) ** 0.5)(xp)
    zeros = {"weight": np.zeros((8, 3), np.float32), "bias": np.zeros(3, np.float32)}
    framework_of(model).set_weights(model.fc, zeros)
    return model


def frozen_by_the_network(xp):
    model = ending_in(lambda self, y, xp: y)(xp)
    setattr(model.fc.weight, *(("requires_grad", False) if xp is torch else ("trainable", False)))
    return model


def normalised_weight(xp):
    model = ending_in(lambda self, y, xp: y)(xp)
    (xp.nn.utils.parametrizations if xp is torch else xp.nn.utils).weight_norm(model.fc)
    return model


UNFIT = {
    "no linear layer": no_linear_layer,
    "softmax": ending_in(lambda self, y, xp: xp.nn.functional.softmax(y, 1)),
    "a bias for each class": ending_in(lambda self, y, xp: y + xp.ones([3])),
    "reshaped": ending_in(lambda self, y, xp: y.reshape([-1, 3])),
    "another path in training": ending_in(lambda self, y, xp: y[:, :3] if self.training else y),
    "normalised, from zero": normalised_from_zero,
    "frozen by the network": frozen_by_the_network,
    "weight norm": normalised_weight,
}


@pytest.mark.parametrize("network", UNFIT.values(), ids=UNFIT)
@each_engine
def test_any_other_network_trains_as_if_nothing_was_tried(engine, network):
    backend = start(engine, ON, network=network)
    assert backend.mirror_head is None
    assert_same_arrays(weights_after(backend), weights_after(start(engine, network=network)))
