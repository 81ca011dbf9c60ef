"""Scoring a network, or a run's checkpoint, on the evaluation data."""

import json
import logging
import math
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

import numpy as np
from tqdm import tqdm

from ppcomo.backends import create_backend
from ppcomo.config import Config
from ppcomo.data.batches import Batch, Batches
from ppcomo.data.identity import content_fingerprint
from ppcomo.engine.inputs import TrainingInputs, evaluation_batches, report_skipped
from ppcomo.metric import RunningMetrics, format_metrics
from ppcomo.models.loading import load_file
from ppcomo.utils.errors import RunError
from ppcomo.utils.files import write_text
from ppcomo.weights.formats import WeightsFile, read_weights

log = logging.getLogger(__name__)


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
        metrics, hidden = empty.emptied(), not batches.group.is_main or None
        with closing(batches.epoch()) as stream:
            for batch in tqdm(stream, "Evaluating", len(batches), leave=False, disable=hidden):
                if len(batch):
                    logits = predict(batch.images)
                    metrics.add(
                        logits, batch.labels, loss.total(logits, loss.targets(batch.targets))
                    )
                    observe(batch, logits)
        return metrics

    metrics = sum(batches.group.all_gather(count_share), empty)
    report_skipped(batches)
    if not math.isfinite(metrics.loss):
        raise RunError("the network's outputs on the evaluation data hold NaN or infinity")
    return metrics


def log_evaluation(epoch: int, metrics: RunningMetrics, config: Config) -> None:
    losses = {config.Loss.Eval[0].name: metrics.loss, "loss": metrics.loss}
    log.info("[Eval][Epoch %d][Avg]%s", epoch, format_metrics(losses | metrics.accuracies()))


def score_checkpoint(inputs: TrainingInputs, name: str) -> RunningMetrics | None:
    """One of the run's checkpoints, on the images that are now scored after each epoch."""
    file = _weights(inputs, name)
    return _score(inputs, file, inputs.eval) if file and inputs.eval else None


def final_test(inputs: TrainingInputs) -> dict[str, Any]:
    """The scores on test images that were kept apart. `test.json` sees that they are taken once."""
    config, splits, path = inputs.config, inputs.splits, inputs.config.output_dir / "test.json"
    if not (splits.val and splits.test and (file := _weights(inputs, "best_model"))):
        return {}

    def stored() -> Any:
        with suppress(OSError, ValueError):
            return json.loads(path.read_bytes())

    of = {"checkpoint": file.record.checkpoint, "pictures": content_fingerprint(splits.test)}
    scores = inputs.group.broadcast(stored)
    if not isinstance(scores, dict) or scores.pop("of", None) != of:
        batches = evaluation_batches(config, splits.test, inputs.group)
        scores = _score(inputs, file, batches).scores()
        inputs.group.broadcast(lambda: write_text(path, json.dumps(scores | {"of": of}) + "\n"))
    shares = {name: value for name, value in scores.items() if name != "images"}
    log.info(
        "[Test] best_model on the %d test images: %s", scores["images"], format_metrics(shares)
    )
    return {f"test_{name}": value for name, value in scores.items()}


def _weights(inputs: TrainingInputs, name: str) -> WeightsFile | None:
    path = inputs.config.output_dir / f"{name}.pdparams"
    return inputs.group.broadcast(lambda: read_weights(path) if path.exists() else None)


def _score(inputs: TrainingInputs, file: WeightsFile, batches: Batches) -> RunningMetrics:
    backend = create_backend(inputs.config)
    load_file(backend.model, file)
    return evaluate(backend.predict, batches, inputs.config)
