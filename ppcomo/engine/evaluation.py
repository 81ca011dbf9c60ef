"""Scoring a network on the evaluation data."""

import math
from collections.abc import Callable
from contextlib import closing

import numpy as np
from tqdm import tqdm

from ppcomo.config import Config
from ppcomo.data.batches import Batch, Batches
from ppcomo.engine.inputs import report_skipped
from ppcomo.engine.metrics import Tally
from ppcomo.errors import RunError


def evaluate(
    predict: Callable[[np.ndarray], np.ndarray],
    batches: Batches,
    config: Config,
    observe: Callable[[Batch, np.ndarray], None] = lambda batch, logits: None,
) -> Tally:
    """Count each image once. `predict` maps images to logits, and `observe` sees each batch's."""
    empty = Tally.of(config.Metric.Eval)
    loss = config.Loss.Eval[0].for_labels(batches.dataset.labels, batches.class_num)

    def count_share() -> Tally:
        tally, hidden = Tally.of(config.Metric.Eval), None if batches.team.leads else True
        with closing(batches.epoch()) as stream:
            for batch in tqdm(stream, "Evaluating", len(batches), leave=False, disable=hidden):
                if len(batch):
                    logits = predict(batch.images)
                    tally.add(logits, loss.targets(batch.targets), batch.labels)
                    observe(batch, logits)
        return tally

    tally = sum(batches.team.each(count_share), empty)
    report_skipped(batches)
    if not math.isfinite(tally.loss):
        raise RunError("the network's outputs on the evaluation data hold NaN or infinity")
    return tally
