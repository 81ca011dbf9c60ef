"""`refresh_statistics` gives batch norm the means of the batches' statistics, and does no more."""

import numpy as np
import pytest
from helpers import assert_same_arrays
from stepping import ENGINES, IMAGES, network_of, start, weights_after

from ppcomo.models.frameworks import framework_of

BATCHES = [IMAGES[0] + 1, IMAGES[1][:0], IMAGES[2] * 2, IMAGES[3][:4]]
STATISTICS = "._mean", "._variance"
pytestmark = pytest.mark.parametrize("engine", ENGINES.values(), ids=ENGINES)


def two_norms(xp):
    """Dropout and a linear layer before each of two batch norms."""
    norm = getattr(xp.nn, "BatchNorm1D", None) or xp.nn.BatchNorm1d

    def forward(self, x):
        x = self.bn1(self.fc1(self.dropout(x.reshape([len(x), 12, -1]).mean(2))))
        return self.bn2(self.fc2(self.dropout(x)))

    layers = {"fc1": xp.nn.Linear(12, 6), "bn1": norm(6), "fc2": xp.nn.Linear(6, 3), "bn2": norm(3)}
    return network_of(xp, forward, dropout=xp.nn.Dropout(0.5), **layers)


def expected_statistics(weights, engine):
    """Those of `two_norms`, in numpy."""
    sums, images = {}, sum(map(len, BATCHES))
    for batch in filter(len, BATCHES):
        x = batch.astype(np.float64).reshape(len(batch), 12, -1).mean(2)
        for fc, bn in ("fc1", "bn1"), ("fc2", "bn2"):
            x = x @ weights[f"{fc}.weight"] + weights[f"{fc}.bias"]
            found = x.mean(0), x.var(0, ddof=engine == ENGINES["torch"])
            for leaf, value in zip(STATISTICS, found, strict=True):
                sums[bn + leaf] = sums.get(bn + leaf, 0) + value * len(batch) / images
            x = (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5)
            x = x * weights[f"{bn}.weight"] + weights[f"{bn}.bias"]
    return sums


@pytest.mark.parametrize("ema", ["EMA=null", "EMA.decay=0.9"])
def test_statistics_are_the_batches_means_without_dropout(engine, ema):
    backend = start(engine, ema, network=two_norms)
    expected = expected_statistics(weights_after(backend), engine)
    backend.refresh_statistics(iter(BATCHES))
    for key, array in expected.items():
        np.testing.assert_allclose(backend.snapshot()[0][key], array, 1e-4, 1e-6, err_msg=key)


@pytest.mark.parametrize("settings", [[], ["EMA.decay=0.9", "Global.mirror_head=true"]], ids=str)
def test_a_networks_statistics_equal_pytorchs_own_and_are_used(engine, settings):
    from torch import tensor
    from torch.optim.swa_utils import update_bn

    backend = start(engine, *settings)
    twin = start(ENGINES["torch"], weights=weights_after(backend)).model
    stale = backend.predict(IMAGES[0])
    backend.refresh_statistics(IMAGES)
    update_bn(tensor(IMAGES), twin)
    weights = backend.snapshot()[0]
    for key, array in framework_of(twin).get_weights(twin).items():
        # PyTorch's variance is the unbiased one: by 64/63 on the smallest maps here.
        tolerance = 1 / 63 if key.endswith("_variance") else 0
        np.testing.assert_allclose(weights[key], array, tolerance, 1e-5, err_msg=key)
    fresh = start(engine, weights=weights).predict(IMAGES[0])
    np.testing.assert_allclose(backend.predict(IMAGES[0]), fresh, atol=1e-6)
    assert np.abs(fresh - stale).max() > 0.01


@pytest.mark.parametrize("ema", ["EMA=null", "EMA.decay=0.9"])
def test_only_the_statistics_of_layers_that_train_change(engine, ema):
    backend = start(engine, ema, "Global.freeze=[stem, stage2.0]")
    weights_after(backend)
    before, state = backend.snapshot()
    backend.refresh_statistics(BATCHES)
    after, state_after = backend.snapshot()
    assert_same_arrays(state_after, state)
    for key, array in before.items():
        changes = key.endswith(STATISTICS) and not key.startswith(("stem.", "stage2.0."))
        assert np.array_equal(after[key], array) != changes, key


def test_a_layer_that_the_network_keeps_in_evaluation_mode_is_frozen(engine):
    def network(xp):
        model = two_norms(xp)
        base = type(model).__base__

        def train(self, *mode):
            base.train(self, *mode)
            self.bn1.training = False

        type(model).train = train
        return model

    backend = start(engine, network=network)
    backend.refresh_statistics(BATCHES)
    weights = backend.snapshot()[0]
    assert not weights["bn1._mean"].any()
    assert weights["bn2._mean"].all()


def test_training_goes_on_as_before_even_after_a_stop(engine):
    def stopped():
        yield IMAGES[0]
        raise InterruptedError

    backend, unrefreshed = start(engine), start(engine)
    weights_after(backend, range(2))
    with pytest.raises(InterruptedError):
        backend.refresh_statistics(stopped())
    weights_after(unrefreshed, range(2))
    unrefreshed.restore(*backend.snapshot())
    np.testing.assert_array_equal(backend.predict(IMAGES[0]), unrefreshed.predict(IMAGES[0]))
    assert_same_arrays(*(weights_after(it, range(2, 5)) for it in (backend, unrefreshed)))
