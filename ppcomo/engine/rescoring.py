"""Scoring a run's saved weights on other images than those that picked them."""

import json
import logging
from contextlib import suppress
from typing import Any

from ppcomo.backends import create_backend
from ppcomo.data.batches import Batches
from ppcomo.data.identity import content_fingerprint
from ppcomo.engine.evaluation import evaluate
from ppcomo.engine.inputs import TrainingInputs, evaluation_batches
from ppcomo.engine.reporting import figures
from ppcomo.metric import RunningMetrics
from ppcomo.models.loading import load_file
from ppcomo.utils.files import write_text
from ppcomo.weights.formats import WeightsFile, read_weights

log = logging.getLogger(__name__)


def _weights(inputs: TrainingInputs, name: str = "best_model") -> WeightsFile | None:
    path = inputs.config.output_dir / f"{name}.pdparams"
    return inputs.group.broadcast(lambda: read_weights(path) if path.exists() else None)


def _score(inputs: TrainingInputs, file: WeightsFile, batches: Batches) -> RunningMetrics:
    backend = create_backend(inputs.config)
    load_file(backend.model, file)
    return evaluate(backend.predict, batches, inputs.config)


def score_again(inputs: TrainingInputs, name: str) -> RunningMetrics | None:
    """One of the run's checkpoints, on the images that are now scored after each epoch."""
    file = _weights(inputs, name)
    return _score(inputs, file, inputs.eval) if file and inputs.eval else None


def final_test(inputs: TrainingInputs) -> dict[str, Any]:
    """The scores on test images that were kept apart. `test.json` sees that they are taken once."""
    config, splits, path = inputs.config, inputs.splits, inputs.config.output_dir / "test.json"
    if not (splits.val and splits.test and (file := _weights(inputs))):
        return {}

    def stored() -> Any:
        with suppress(OSError, ValueError):
            return json.loads(path.read_bytes())

    of = {"checkpoint": file.record.checkpoint, "pictures": content_fingerprint(splits.test)}
    scores = inputs.group.broadcast(stored)
    if not isinstance(scores, dict) or scores.pop("of", None) != of:
        scores = _score(
            inputs, file, evaluation_batches(config, splits.test, inputs.group)
        ).scores()
        inputs.group.broadcast(lambda: write_text(path, json.dumps(scores | {"of": of}) + "\n"))
    shares = {name: value for name, value in scores.items() if name != "images"}
    log.info("[Test] best_model on the %d test images: %s", scores["images"], figures(shares))
    return {f"test_{name}": value for name, value in scores.items()}
