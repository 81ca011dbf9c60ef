"""A setting takes effect, or is refused."""

import numpy as np
import pytest
from stepping import ENGINES, network_of, start, weights_after

from ppcomo.utils.errors import UserError


@pytest.mark.parametrize("engine", ENGINES.values())
def test_use_promote_is_refused_unless_it_is_off(engine):
    assert start(engine, "AMP.use_promote=False").config.AMP.use_promote is False
    with pytest.raises(UserError, match=r"AMP\.use_promote"):
        start(engine, "AMP.use_promote=True")


@pytest.mark.parametrize("engine", ENGINES.values())
def test_muons_filters_follow_no_weight_decay_name(engine):
    muon = "Optimizer.name=Muon", "Optimizer.no_weight_decay_name=stem"
    decayed, plain = (
        weights_after(start(engine, *muon, f"Optimizer.filter_weight_decay={decay}"), [0])
        for decay in (1, 0)
    )
    for key in (key for key, array in plain.items() if array.ndim == 4):
        assert np.array_equal(decayed[key], plain[key]) == key.startswith("stem."), key


@pytest.mark.parametrize("mirror_head", [False, True])
@pytest.mark.parametrize("engine", [ENGINES["tuned"], ENGINES["stock"]])
def test_a_paddle_parameters_own_rate_and_regularizer_count(engine, mirror_head):
    def network(paddle):
        fixed = paddle.ParamAttr(learning_rate=0.0)
        ones = paddle.nn.initializer.Constant(1.0)
        decayed = paddle.ParamAttr(initializer=ones, regularizer=paddle.regularizer.L2Decay(2.0))
        fc = paddle.nn.Linear(3, 3, weight_attr=fixed, bias_attr=decayed)
        return network_of(paddle, lambda self, x: self.fc(x.mean([2, 3])), fc=fc)

    backend = start(engine, f"Global.mirror_head={mirror_head}", network=network)
    before, after = backend.snapshot()[0], weights_after(backend, [0])
    np.testing.assert_array_equal(after["fc.weight"], before["fc.weight"])
    # The loss's gradients sum to zero over the classes, which leaves the decay.
    assert after["fc.bias"].mean() == pytest.approx(1 - 0.01 * 2.0)
