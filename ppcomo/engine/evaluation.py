"""Scoring a network on the evaluation data."""

import math
from collections.abc import Callable
from contextlib import closing

import numpy as np
from tqdm import tqdm

from ppcomo.config import Config
from ppcomo.data.batches import Batch, Batches
from ppcomo.engine.inputs import report_skipped
from ppcomo.metric import RunningMetrics
from ppcomo.utils.errors import RunError


def evaluate(
    predict: Callable[[np.ndarray], np.ndarray],
    batches: Batches,
    config: Config,
    observe: Callable[[Batch, np.ndarray], None] = lambda batch, logits: None,
) -> RunningMetrics:
    """Count each image once. `predict` maps images to logits, and `observe` sees each batch's."""
    empty = RunningMetrics.of(config.Metric.Eval)
    loss = config.Loss.Eval[0].for_labels(batches.dataset.labels, batches.class_num)

    def count_share() -> RunningMetrics:
        tally, hidden = (
            RunningMetrics.of(config.Metric.Eval),
            None if batches.group.is_main else True,
        )
        with closing(batches.epoch()) as stream:
            for batch in tqdm(stream, "Evaluating", len(batches), leave=False, disable=hidden):
                if len(batch):
                    logits = predict(batch.images)
                    tally.add(logits, batch.labels, loss.total(logits, loss.targets(batch.targets)))
                    observe(batch, logits)
        return tally

    tally = sum(batches.group.all_gather(count_share), empty)
    report_skipped(batches)
    if not math.isfinite(tally.loss):
        raise RunError("the network's outputs on the evaluation data hold NaN or infinity")
    return tally
