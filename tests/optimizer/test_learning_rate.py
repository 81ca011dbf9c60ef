"""The schedules, against Paddle's own."""

import pytest
from paddle.optimizer import lr

from ppcomo.optimizer.learning_rate import Cosine, Linear, MultiStepDecay, Piecewise


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (Cosine(learning_rate=0.1, warmup_epoch=2), lr.CosineAnnealingDecay(0.1, 28)),
        (
            Linear(learning_rate=0.1, end_lr=0.01, power=2, warmup_epoch=2),
            lr.PolynomialDecay(0.1, 28, 0.01, 2),
        ),
        (
            MultiStepDecay(learning_rate=0.1, milestones=[1, 3, 50], warmup_epoch=2),
            lr.MultiStepDecay(0.1, [7, 21, 350]),
        ),
        (
            Piecewise(decay_epochs=[1, 3], values=[0.1, 0.5, 0.2], warmup_epoch=2),
            lr.PiecewiseDecay([7, 21], [0.1, 0.5, 0.2]),
        ),
    ],
)
def test_schedules(ours, theirs):
    theirs = lr.LinearWarmup(theirs, 14, 0, 0.1)
    for step in range(6 * 7):
        assert ours.rate(step, 7, 6) == pytest.approx(theirs(), abs=1e-12)
        theirs.step()


def test_a_warm_up_longer_than_the_run():
    schedule = Cosine(learning_rate=0.1, warmup_epoch=5)
    assert [schedule.rate(step, 4, 1) for step in range(4)] == pytest.approx(
        [0, 0.025, 0.05, 0.075]
    )
