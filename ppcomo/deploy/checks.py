"""Comparing an export, in its real runtime, with the trained model."""

import logging
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from ppcomo.config import Config
from ppcomo.data.batches import Batch, Batches
from ppcomo.deploy.folder import Export
from ppcomo.deploy.manifest import Precision
from ppcomo.deploy.runtimes import load_runtime
from ppcomo.engine.evaluation import evaluate
from ppcomo.process import thread_count
from ppcomo.utils.arrays import log_softmax
from ppcomo.utils.errors import RunError

log = logging.getLogger(__name__)
Network: TypeAlias = Callable[[np.ndarray], np.ndarray]

TOLERANCES = {"fp32": 1e-4, "bf16": 0.25, "int8": 0.5}
"""The last two only tell broken from rounded; the top-1 loss is what judges them."""
_FLOOR = 1e-30


class FailedCheck(RunError):
    def __init__(self, finding: str) -> None:
        super().__init__(f"the export failed its check, so nothing was published: {finding}")


def difference(probabilities: np.ndarray, logits: np.ndarray) -> float:
    """The largest difference in log-probability, as a share of the largest logit.

    Probabilities themselves would hide an error in every class but the likeliest.
    """
    if probabilities.shape != logits.shape:
        return float("inf")
    wanted = np.maximum(log_softmax(logits), np.log(_FLOOR))
    gap = np.abs(_log(probabilities) - wanted).max()
    return float(gap / max(np.abs(logits).max(), 1))


def check_answers(export: Export, trained: Network, images: np.ndarray) -> float:
    """Compare each fp32 graph on the first image alone, and on all. `trained` returns logits."""
    logits = trained(images)
    if not np.isfinite(logits).all():
        raise FailedCheck("the trained model's own outputs hold NaN or infinity")
    gaps = []
    for model in export.models:
        run = load_runtime([model], "fp32", thread_count())
        gaps += [_within("fp32", difference(run(images[:n]), logits[:n])) for n in (1, None)]
    return max(gaps)


def check_accuracy(
    export: Network,
    trained: Network,
    batches: Batches,
    config: Config,
    precision: Precision,
    max_loss: float,
) -> dict[str, float]:
    """Score both on the evaluation data. `max_loss` is in points of top-1 accuracy."""
    hits, gaps = [], []

    def compare(batch: Batch, logits: np.ndarray) -> None:
        probabilities = export(batch.images)
        hits.append(int((probabilities.argmax(axis=1) == batch.labels).sum()))
        gaps.append(_within(precision, difference(probabilities, logits)))

    tally = evaluate(trained, batches, config, compare)
    lost, count = tally.hits[1] - sum(hits), tally.images
    before, after, loss = tally.hits[1] / count, sum(hits) / count, 100 * lost / count
    finding = (
        f"{precision} scores {after:.2%} top-1 on {count:,} images, against the trained model's "
        f"{before:.2%}: a loss of {loss:.2f} points"
    )
    # In a small test set one image is many points, and any rounding may tip one.
    if loss > max_loss and lost > 1:
        raise FailedCheck(f"{finding}. --max-loss allows {max_loss:g}.")
    log.info("%s", finding)
    scores = {"top1": after, "trained_top1": before, "top1_loss_points": loss, "images": count}
    return {"difference": max(gaps), **scores}


def _log(probabilities: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(probabilities, _FLOOR))


def _within(precision: Precision, gap: float) -> float:
    if not gap <= (limit := TOLERANCES[precision]):
        raise FailedCheck(
            f"in {precision} its outputs differ from the trained model's by {gap:.1e} of the "
            f"largest logit (allowed: {limit:.0e})"
        )
    return gap
