"""The framework-free arithmetic, against Paddle's own."""

import numpy as np
import paddle
import pytest
from paddle.nn import functional as F
from paddle.optimizer import lr

from ppcomo.loss import CELoss
from ppcomo.metric import RunningMetrics, TopkAcc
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


@pytest.mark.parametrize("epsilon", [0, 0.1])
def test_loss_and_accuracy_of_mixed_labels(epsilon):
    random = np.random.default_rng(0)
    logits, labels = random.standard_normal((40, 9), np.float32), random.integers(9, size=40)
    shares = (0.7 * np.eye(9)[labels] + 0.3 * np.eye(9)[labels[::-1]]).astype(np.float32)
    tally = RunningMetrics.of([TopkAcc(topk=3)])
    tally.add(logits, CELoss(epsilon=epsilon).targets(shares), labels)

    x, smooth = paddle.to_tensor(logits), F.label_smooth(paddle.to_tensor(shares), epsilon=epsilon)
    assert tally.loss == pytest.approx(float(F.cross_entropy(x, smooth, soft_label=True)))
    for k in (1, 3, 5):
        expected = paddle.metric.accuracy(x, paddle.to_tensor(labels[:, None]), k)
        assert tally.accuracies()[f"top{k}"] == pytest.approx(float(expected))


def test_equal_logits_are_no_free_hit():
    tally = RunningMetrics.of([])
    tally.add(np.zeros((10, 10)), np.eye(10), np.arange(10))
    assert tally.accuracies() == {"top1": 0.1, "top5": 0.5}


def test_balanced_classes_weigh_the_same():
    labels = np.array([0] * 9 + [2] * 3)
    targets = CELoss(class_weights="balanced").for_labels(labels, 3).targets(np.eye(3)[labels])
    np.testing.assert_allclose(targets.sum(axis=0), [6, 0, 6], rtol=1e-6)
