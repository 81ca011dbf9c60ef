"""`ppcomo export_model`: write, check in the real runtime, and only then publish."""

import copy
import logging
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import numpy as np

from ppcomo.config import Config
from ppcomo.data.batches import Batch, Batches
from ppcomo.data.classes import class_count
from ppcomo.deploy.folder import Export, ExportFolder, Format, Manifest, Precision
from ppcomo.deploy.inference import manifest_of, random_batch
from ppcomo.deploy.predictor import Network, Predictor
from ppcomo.deploy.runtimes import load_runtime, require_extra
from ppcomo.engine.evaluation import evaluate
from ppcomo.engine.inputs import evaluation_batches, report_skipped
from ppcomo.engine.trained import TrainedModel
from ppcomo.models import WrongBackend
from ppcomo.models.agreement import check_agreement
from ppcomo.process import thread_count
from ppcomo.utils.arrays import log_softmax
from ppcomo.utils.errors import RunError, UserError
from ppcomo.utils.frameworks import is_installed

log = logging.getLogger(__name__)

CALIBRATION_IMAGES = 512
_AS_REFERENCE = {
    "Global.backend": "paddle",
    "Global.device": "cpu",
    "Global.to_static": None,
    "AMP.use_amp": False,
}
"""However the weights were trained, they are exported from Paddle and judged in fp32."""
TOLERANCES = {"fp32": 1e-4, "bf16": 0.25, "int8": 0.5}
"""The last two only tell broken from rounded; the top-1 loss is what judges them."""
_FLOOR = 1e-30


class FailedCheck(RunError):
    def __init__(self, finding: str) -> None:
        super().__init__(f"the export failed its check, so nothing was published: {finding}")


def export(
    config: Config, model_format: Format, precision: Precision, max_loss: float
) -> dict[str, Any]:
    """Export to `Global.save_inference_dir`, and return what the checks found."""
    if model_format == "onnx":
        require_extra("onnx", "openvino")
    elif precision == "int8":
        raise UserError("int8 is for ONNX only; add --format onnx")
    trained = _reference(config)
    config, folder = trained.config, config.Global.save_inference_dir
    asked = {"format": model_format, "precision": precision}
    manifest = manifest_of(trained).model_copy(update=asked)
    if precision != "fp32":
        config = _preprocessing_as(manifest, config)
        evaluation = evaluation_batches(config, trained.scored_images())

    log.info("Exporting %s as %s in %s", manifest.network, model_format, precision)
    with ExportFolder(folder).publishing(model_format) as draft:
        write_model(trained.backend.model, manifest, draft)
        reference, images = trained.backend.predict, random_batch(trained.config, 5)
        found = {"difference": check_answers(Export.open(draft), reference, images)}
        if precision != "fp32":
            reduce_precision(manifest, draft, _calibration(config, trained))
            # The predictor must not outlive this call: Windows won't move a file that it holds.
            found = check_accuracy(Predictor(draft), reference, evaluation, config, max_loss)
    log.info("Checked against the trained model, and published in %s", folder)
    return {"folder": str(folder), **asked, **found}


def _reference(config: Config) -> TrainedModel:
    try:
        trained = TrainedModel.of(config.updated(_AS_REFERENCE))
    except WrongBackend:
        raise UserError(
            f"{config.Arch.name} is a PyTorch module, and exports are made from Paddle. Register "
            "it as a blueprint or a Paddle layer."
        ) from None
    if config.Global.backend == "torch" and is_installed("torch"):
        # The PyTorch network is what was trained, and its source may have been edited.
        with suppress(WrongBackend):
            twin = TrainedModel.of(config.updated(_AS_REFERENCE | {"Global.backend": "torch"}))
            images = np.ascontiguousarray(random_batch(trained.config, 2))
            check_agreement(trained.backend.model, twin.backend.model, images)
    return trained


def _preprocessing_as(manifest: Manifest, config: Config) -> Config:
    """A copy whose images are prepared as the export prepares them."""
    transforms = manifest.model_dump(mode="json")["transforms"]
    config.split("Eval")
    changes: dict[str, Any] = {"DataLoader.Eval.dataset.transform_ops": transforms}
    if manifest.precision == "int8":
        config.split("Train")
        changes |= {
            "DataLoader.Train.dataset.transform_ops": transforms,
            "DataLoader.Train.dataset.batch_transform_ops": [],
            "DataLoader.Train.sampler.batch_size": 8,  # Every layer's input is held at once.
        }
    return config.updated(changes)


def _calibration(config: Config, trained: TrainedModel) -> Iterator[np.ndarray]:
    split = config.split("Train")
    limit = min(split.dataset.limit or CALIBRATION_IMAGES, CALIBRATION_IMAGES)
    dataset = trained.training_images().limited(limit)
    log.info("Calibrating on %d training images", len(dataset))
    count, levels = class_count(dataset, config.Arch.class_num), config.Global.pixel_levels
    batches = Batches(dataset, split, count, training=False, levels=levels)
    with closing(batches.epoch()) as stream:
        yield from (batch.images for batch in stream if len(batch))
    report_skipped(batches)


def write_model(model: Any, manifest: Manifest, folder: Path) -> None:
    """Write a folded fp32 copy of a Paddle model into an empty folder."""
    from ppcomo.deploy.paddle_format import add_paddle2_graph, write_paddle
    from ppcomo.graph.folding import fold_batch_norms

    folded = copy.deepcopy(model)
    folded.eval()
    fold_batch_norms(folded, manifest.image_shape)
    if manifest.format == "paddle":
        write_paddle(folded, manifest.image_shape, folder)
        add_paddle2_graph(folded, manifest.image_shape, folder)
    else:
        from ppcomo.deploy.onnx_format import to_onnx

        graph = to_onnx(folded, manifest.image_shape, manifest.class_num)
        (folder / "inference.onnx").write_bytes(graph.SerializeToString())
    manifest.model_copy(update={"precision": "fp32"}).write(folder)


def reduce_precision(manifest: Manifest, folder: Path, calibration: Iterable[np.ndarray]) -> None:
    """Bring the fp32 export in `folder` to the manifest's precision.

    bf16 is a note for the runtime, so that those files also serve a processor without it.
    """
    if manifest.precision == "int8":
        from ppcomo.deploy.quantisation import quantise

        quantise(folder / "inference.onnx", calibration)
    manifest.write(folder)


def difference(probabilities: np.ndarray, logits: np.ndarray) -> float:
    """The largest difference in log-probability, as a share of the largest logit.

    Probabilities themselves would hide an error in every class but the likeliest.
    """
    if probabilities.shape != logits.shape:
        return float("inf")
    wanted = np.maximum(log_softmax(logits), np.log(_FLOOR))
    gap = np.abs(np.log(np.maximum(probabilities, _FLOOR)) - wanted).max()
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
    export: Predictor, trained: Network, batches: Batches, config: Config, max_loss: float
) -> dict[str, float]:
    """Score both on the evaluation data. `max_loss` is in points of top-1 accuracy."""
    if (precision := export.precision) != export.manifest.precision:
        raise UserError("a bf16 export can only be checked on a processor with bfloat16")
    hits, gaps = [], []

    def compare(batch: Batch, logits: np.ndarray) -> None:
        probabilities = export.run(batch.images)
        hits.append(int((probabilities.argmax(axis=1) == batch.labels).sum()))
        gaps.append(_within(precision, difference(probabilities, logits)))

    metrics = evaluate(trained, batches, config, compare)
    lost, count = metrics.hits[1] - sum(hits), metrics.images
    before, after, loss = metrics.hits[1] / count, sum(hits) / count, 100 * lost / count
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


def _within(precision: Precision, gap: float) -> float:
    if not gap <= (limit := TOLERANCES[precision]):
        raise FailedCheck(
            f"in {precision} its outputs differ from the trained model's by {gap:.1e} of the "
            f"largest logit (allowed: {limit:.0e})"
        )
    return gap
