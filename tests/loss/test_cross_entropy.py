"""The loss and the accuracies in numpy, against Paddle's own."""

import numpy as np
import paddle
import pytest
from paddle.nn import functional as F

from ppcomo.loss.cross_entropy import CELoss
from ppcomo.metric import RunningMetrics, TopkAcc


@pytest.mark.parametrize("epsilon", [0, 0.1])
def test_loss_and_accuracy_of_mixed_labels(epsilon):
    random = np.random.default_rng(0)
    logits, labels = random.standard_normal((40, 9), np.float32), random.integers(9, size=40)
    shares = (0.7 * np.eye(9)[labels] + 0.3 * np.eye(9)[labels[::-1]]).astype(np.float32)
    metrics = RunningMetrics.of([TopkAcc(topk=3)])
    loss = CELoss(epsilon=epsilon)
    metrics.add(logits, labels, loss.total(logits, loss.targets(shares)))

    x, smooth = paddle.to_tensor(logits), F.label_smooth(paddle.to_tensor(shares), epsilon=epsilon)
    assert metrics.loss == pytest.approx(float(F.cross_entropy(x, smooth, soft_label=True)))
    for k in (1, 3, 5):
        expected = paddle.metric.accuracy(x, paddle.to_tensor(labels[:, None]), k)
        assert metrics.accuracies()[f"top{k}"] == pytest.approx(float(expected))


def test_equal_logits_are_no_free_hit():
    metrics = RunningMetrics.of([])
    metrics.add(np.zeros((10, 10)), np.arange(10), 0)
    assert metrics.accuracies() == {"top1": 0.1, "top5": 0.5}


def test_balanced_classes_weigh_the_same():
    labels = np.array([0] * 9 + [2] * 3)
    targets = CELoss(class_weights="balanced").for_labels(labels, 3).targets(np.eye(3)[labels])
    np.testing.assert_allclose(targets.sum(axis=0), [6, 0, 6], rtol=1e-6)
