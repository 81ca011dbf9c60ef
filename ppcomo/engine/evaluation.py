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
    tally, [loss] = Tally.of(config.Metric.Eval), config.Loss.Eval
    with closing(batches.epoch()) as stream:
        for batch in tqdm(stream, "Evaluating", len(batches), leave=False, disable=None):
            if len(batch):
                logits = predict(batch.images)
                tally.add(logits, loss.targets(batch.targets), batch.labels)
                observe(batch, logits)
    report_skipped(batches)
    if not math.isfinite(tally.loss):
        raise RunError("the network's outputs on the evaluation data hold NaN or infinity")
    return tally
