"""Both backends, and both of Paddle's kinds of kernel, take the same steps."""

import numpy as np
import pytest
from helpers import assert_same_arrays
from stepping import ENGINES, IMAGES, PARTS, SMOOTH, TARGETS, network_of, start, weights_after

from ppcomo import arch, onednn, torch_arch
from ppcomo.blueprints.parts import Como, Conv, Head
from ppcomo.utils.user_code import import_file

OPTIMIZERS = [
    ["Optimizer.name=Momentum"],
    ["Optimizer.use_nesterov=true", "Optimizer.one_dim_param_no_weight_decay=true"],
    ["Optimizer.name=SGD"],
    ["Optimizer.name=Muon", "Optimizer.filter_lr_scale=0.02"],
    ["Optimizer.name=Adam", "Optimizer.epsilon=1e-2"],
    ["Optimizer.name=AdamW", "Optimizer.epsilon=1e-2", "Optimizer.no_weight_decay_name=bn fc"],
]


@pytest.mark.parametrize("optimizer", [*OPTIMIZERS[:-1], [*OPTIMIZERS[-1], *SMOOTH]], ids=" ".join)
def test_five_steps_agree(optimizer):
    import_file(PARTS)  # With AdamW, a ReLU's input comes within 1e-6 of 0 in the fourth step.
    initial = start().snapshot()[0]
    results = {
        name: weights_after(start(engine, *optimizer, weights=initial))
        for name, engine in ENGINES.items()
    }
    for name in ("tuned", "stock"):
        for key, expected in results["torch"].items():
            # PyTorch's running variance is the unbiased one: by 64/63 on the smallest maps here.
            tolerance = 1 / 63 if key.endswith("_variance") else 0
            np.testing.assert_allclose(results[name][key], expected, tolerance, 2e-5, err_msg=key)
    assert np.abs(results["torch"]["head.fc.weight"] - initial["head.fc.weight"]).max() > 5e-4


def test_muon_takes_each_split_of_a_grouped_layer_alone():
    # Shallow, since in a deep network ReLUs that tip by rounding move a step by several percent.
    parts = [Conv(3, 64, relu=False), Como(64, 64, groups=32, relu=False), Head(64, 3)]

    def network(xp):
        return (arch if xp.__name__ == "paddle" else torch_arch).build(parts)

    initial, muon = start(network=network).snapshot()[0], "Optimizer.name=Muon"
    ours, theirs = (
        weights_after(start(ENGINES[name], muon, weights=initial, network=network), [0])
        for name in ("tuned", "torch")
    )
    key = "1.conv.weight"
    step = theirs[key] - initial[key]
    assert np.linalg.norm(ours[key] - theirs[key]) < 1e-3 * np.linalg.norm(step)


@pytest.mark.parametrize("optimizer", [OPTIMIZERS[0], *OPTIMIZERS[3::2]], ids=" ".join)
@pytest.mark.parametrize("engine", ENGINES.values())
def test_a_snapshot_carries_on_exactly(engine, optimizer):
    first, second = (start(engine, *optimizer, "EMA.decay=0.5") for _ in range(2))
    weights_after(first, range(2))
    second.restore(*first.snapshot())
    assert_same_arrays(weights_after(second, range(2, 5)), weights_after(first, range(2, 5)))


@pytest.mark.parametrize(
    ("settings", "decays"),
    [
        ("{decay: 0.75, warmup: false}", [0.75] * 5),
        ("{decay: 0.2}", [0, 1 / 10, 2 / 11, 0.2, 0.2]),
        ("{warmup: true}", [0, 1 / 10, 2 / 11, 3 / 12, 4 / 13]),
    ],
)
@pytest.mark.parametrize("engine", ENGINES.values())
def test_ema_averages_the_weights_of_each_step(engine, settings, decays):
    plain = start(engine)
    expected = plain.snapshot()[0]
    for step, decay in enumerate(decays):
        now = weights_after(plain, [step])
        expected = {key: decay * array + (1 - decay) * now[key] for key, array in expected.items()}
    for key, array in weights_after(start(engine, f"EMA={settings}")).items():
        np.testing.assert_allclose(array, expected[key], atol=1e-6, err_msg=key)


@pytest.mark.parametrize("engine", ENGINES.values())
def test_an_average_that_was_saved_without_a_count_is_not_warmed_up_again(engine):
    old, new = start(engine, "EMA={decay: 0.9, warmup: false}"), start(engine, "EMA.decay=0.9")
    weights_after(old, range(2))
    weights, state = old.snapshot()
    del state["averaged_steps"]
    new.restore(weights, state)
    assert_same_arrays(weights_after(new, range(2, 5)), weights_after(old, range(2, 5)))


@pytest.mark.parametrize("engine", ENGINES.values())
def test_ema_averages_a_shared_layer_once(engine):
    def network(xp):
        fc = xp.nn.Linear(3, 3)
        return network_of(xp, lambda self, x: self.a(self.b(x.mean([2, 3]))), a=fc, b=fc)

    backend = start(engine, "EMA={decay: 0.5, warmup: false}", network=network)
    before, after = backend.snapshot()[0], weights_after(backend, [0])
    trained = backend.snapshot()[1]["unaveraged/a.weight"]
    np.testing.assert_allclose(after["a.weight"], (before["a.weight"] + trained) / 2, atol=1e-7)


@pytest.mark.parametrize("shape", [(16, 100), (16, 2, 100), (4, 10_000)], ids=str)
def test_paddles_loss_gradient_holds_for_rows_of_any_sum(shape):
    import paddle

    from ppcomo.backends.paddle_backend import PaddleBackend
    from ppcomo.loss.cross_entropy import CELoss

    random = np.random.default_rng(0)
    logits = random.normal(300, 8, shape).astype(np.float32)
    sums = random.uniform(-1, 3, (*shape[:-1], 1)).clip(0)
    targets = (random.dirichlet([0.1] * shape[-1], shape[:-1]) * sums).astype(np.float32)
    powers = np.exp(logits.astype(np.float64))
    expected = powers / powers.sum(-1, keepdims=True) * sums - targets
    x = paddle.to_tensor(logits, stop_gradient=False)
    CELoss()(x, paddle.to_tensor(targets), PaddleBackend.operations).sum().backward()
    found = x.grad.numpy()
    np.testing.assert_allclose(found, expected, 1e-4, 1e-6)
    assert (sums == 0).any()
    assert not found[sums[..., 0] == 0].any()


@pytest.mark.parametrize("ema", ["EMA=null", "EMA.decay=0.9"])
@pytest.mark.parametrize("engine", ENGINES.values())
def test_frozen_layers_keep_their_weights_and_statistics(engine, ema):
    backend = start(engine, ema, "Global.freeze=[stem, stage2.0]")
    before, after = backend.snapshot()[0], weights_after(backend)
    for key, array in before.items():
        assert np.array_equal(after[key], array) == key.startswith(("stem.", "stage2.0.")), key


@pytest.mark.parametrize("engine", ENGINES.values())
def test_predictions_follow_the_training(engine):
    backend = start(engine)
    backend.predict(IMAGES[0])
    fresh = start(engine, weights=weights_after(backend))
    np.testing.assert_array_equal(backend.predict(IMAGES[0]), fresh.predict(IMAGES[0]))


def test_bfloat16_is_close_to_float32_but_not_it():
    if onednn.unavailable_reason() or not onednn.supports_bf16():
        pytest.skip("this processor has no bfloat16")
    initial, errors = start().snapshot()[0], {}
    for name in ("tuned", "torch"):
        amp = (f"AMP.use_amp={it}" for it in ("false", "true"))
        backends = (start(ENGINES[name], it, weights=initial) for it in amp)
        full, half = (it.to_numpy(it.step(IMAGES[0], TARGETS[0], 0.01, 0)) for it in backends)
        assert 1e-5 < np.abs(full - half).max() < 0.1
        errors[name] = np.linalg.norm(full - half) / np.linalg.norm(full)
    assert errors["tuned"] < 1.5 * errors["torch"]


@pytest.mark.full
def test_a_compiled_step_equals_an_eager_one():
    batch = "DataLoader.Train.sampler.batch_size=16"
    eager = weights_after(start(ENGINES["torch"]))
    for key, array in weights_after(
        start(ENGINES["torch"], "Global.to_static=true", batch)
    ).items():
        np.testing.assert_allclose(array, eager[key], atol=1e-4, err_msg=key)
