"""Both backends, and both of Paddle's kinds of kernel, take the same steps."""

import numpy as np
import pytest
from helpers import TINY, assert_same_arrays

from ppcomo import onednn
from ppcomo.backends import create_backend
from ppcomo.config import load_config
from ppcomo.frameworks import framework_of

ENGINES = {
    "tuned": "Global.backend=paddle",
    "stock": "Global.tuned_kernels=false",
    "torch": "Global.backend=torch",
}
OPTIMIZERS = [
    ["Optimizer.name=Momentum"],
    ["Optimizer.use_nesterov=true", "Optimizer.one_dim_param_no_weight_decay=true"],
    ["Optimizer.name=SGD"],
    ["Optimizer.name=Muon", "Optimizer.filter_lr_scale=0.02"],
    ["Optimizer.name=Adam", "Optimizer.epsilon=1e-2"],
    ["Optimizer.name=AdamW", "Optimizer.epsilon=1e-2", "Optimizer.no_weight_decay_name=bn fc"],
]
RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.standard_normal((5, 16, 3, 16, 16), np.float32)
TARGETS = RANDOM.dirichlet(np.ones(3), (5, 16)).astype(np.float32) / 16


def start(*overrides, weights=None):
    common = ["Arch.class_num=3", "Optimizer.regularizer.coeff=0.1"]
    backend = create_backend(load_config(TINY, [*common, *overrides]))
    if weights:
        framework_of(backend.model).set_weights(backend.model, weights)
    backend.start_training()
    return backend


def weights_after(backend, steps=range(5)):
    for step in steps:
        backend.step(IMAGES[step], TARGETS[step], 0.01, seed=step)
    return backend.snapshot()[0]


@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=" ".join)
def test_five_steps_agree(optimizer):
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
    network = ["Arch.name=ResNeXt50_COMO", "Arch.placement=all", "Optimizer.name=Muon"]
    initial = start(*network).snapshot()[0]
    ours, theirs = (
        weights_after(start(ENGINES[name], *network, weights=initial), [0])
        for name in ("tuned", "torch")
    )
    key = "stage4.2.body.1.conv.weight"
    step = theirs[key] - initial[key]
    assert np.linalg.norm(ours[key] - theirs[key]) < 0.05 * np.linalg.norm(step)


@pytest.mark.parametrize("optimizer", [OPTIMIZERS[0], *OPTIMIZERS[3::2]], ids=" ".join)
@pytest.mark.parametrize("engine", ENGINES.values())
def test_a_snapshot_carries_on_exactly(engine, optimizer):
    first, second = (
        start(engine, *optimizer, "EMA.decay=0.5", "EMA.warmup=false") for _ in range(2)
    )
    weights_after(first, range(2))
    second.restore(*first.snapshot())
    assert_same_arrays(weights_after(second, range(2, 5)), weights_after(first, range(2, 5)))


@pytest.mark.parametrize("engine", ENGINES.values())
def test_ema_averages_the_weights_of_each_step(engine):
    plain = start(engine)
    expected = plain.snapshot()[0]
    for step in range(5):
        now = weights_after(plain, [step])
        expected = {key: 0.75 * array + 0.25 * now[key] for key, array in expected.items()}
    for key, array in weights_after(start(engine, "EMA.decay=0.75", "EMA.warmup=false")).items():
        np.testing.assert_allclose(array, expected[key], atol=1e-6, err_msg=key)


@pytest.mark.parametrize("engine", ENGINES.values())
def test_frozen_layers_keep_their_weights_and_statistics(engine):
    backend = start(engine, "Global.freeze=[stem, stage2.0]")
    before, after = backend.snapshot()[0], weights_after(backend)
    for key, array in before.items():
        assert np.array_equal(after[key], array) == key.startswith(("stem.", "stage2.0.")), key


@pytest.mark.parametrize("engine", ENGINES.values())
def test_predictions_follow_the_training(engine):
    backend = start(engine)
    backend.predict(IMAGES[0])
    fresh = start(engine, weights=weights_after(backend))
    np.testing.assert_array_equal(backend.predict(IMAGES[0]), fresh.predict(IMAGES[0]))


@pytest.mark.parametrize("engine", [ENGINES["tuned"], ENGINES["torch"]])
def test_bfloat16_is_close_to_float32_but_not_it(engine):
    if onednn.unavailable_reason() or not onednn.supports_bf16():
        pytest.skip("this processor has no bfloat16")
    full, half = (
        backend.to_numpy(backend.step(IMAGES[0], TARGETS[0], 0.01, 0))
        for backend in (start(engine), start(engine, "AMP.use_amp=true"))
    )
    assert 1e-5 < np.abs(full - half).max() < 0.1


@pytest.mark.full
def test_a_compiled_step_equals_an_eager_one():
    batch = "DataLoader.Train.sampler.batch_size=16"
    eager = weights_after(start(ENGINES["torch"]))
    for key, array in weights_after(
        start(ENGINES["torch"], "Global.to_static=true", batch)
    ).items():
        np.testing.assert_allclose(array, eager[key], atol=1e-4, err_msg=key)
