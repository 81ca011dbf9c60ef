"""`ppcomo export_model`: write, check, and only then publish."""

import logging
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any

import numpy as np

from ppcomo.config import Config
from ppcomo.data.batches import Batches
from ppcomo.data.classes import class_count
from ppcomo.deploy.checkpoints import classifier_of, noise, prediction_transforms
from ppcomo.deploy.checks import check_accuracy, check_answers
from ppcomo.deploy.classifier import preprocess
from ppcomo.deploy.folder import Export, publishing
from ppcomo.deploy.libraries import require_extra
from ppcomo.deploy.manifest import Format, Manifest, Precision
from ppcomo.deploy.predictor import Predictor
from ppcomo.engine.inputs import evaluation_batches, report_skipped
from ppcomo.engine.trained import Trained
from ppcomo.models import WrongBackend
from ppcomo.models.agreement import check_agreement
from ppcomo.utils.errors import UserError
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


def export(
    config: Config, model_format: Format, precision: Precision, max_loss: float
) -> dict[str, Any]:
    """Export to `Global.save_inference_dir`, and return what the checks found."""
    if model_format == "onnx":
        require_extra("onnx", "openvino")
    elif precision == "int8":
        raise UserError("int8 is for ONNX only; add --format onnx")
    trained = _trained(config)
    if config.Global.backend == "torch" and is_installed("torch"):
        with suppress(WrongBackend):
            _check_twin(trained, config)
    config, folder = trained.config, config.Global.save_inference_dir
    manifest, reference = _manifest(trained, model_format, precision), trained.backend.predict
    if precision != "fp32":
        config = _preprocessing_as(manifest, config)
        evaluation = evaluation_batches(config, trained.scored_images())

    from ppcomo.deploy.writing import reduce_precision, write_model

    log.info("Exporting %s as %s in %s", manifest.network, model_format, precision)
    with publishing(folder, model_format) as draft:
        write_model(trained.backend.model, manifest, draft)
        images = preprocess(manifest.transforms, noise(config, 5))
        found = {"difference": check_answers(Export.open(draft), reference, images)}
        if precision != "fp32":
            reduce_precision(manifest, draft, _calibration(config, trained))
            served = Predictor(draft)
            if served.precision != precision:
                raise UserError("a bf16 export can only be checked on a processor with bfloat16")
            found = check_accuracy(served.run, reference, evaluation, config, precision, max_loss)
            del served  # Windows won't move a file that a runtime holds.
    log.info("Checked against the trained model, and published in %s", folder)
    return {"folder": str(folder), "format": model_format, "precision": precision, **found}


def _trained(config: Config) -> Trained:
    try:
        return Trained.of(config.updated(_AS_REFERENCE))
    except WrongBackend:
        raise UserError(
            f"{config.Arch.name} is a PyTorch module, and exports are made from Paddle. Register "
            "it as a blueprint or a Paddle layer."
        ) from None


def _check_twin(trained: Trained, config: Config) -> None:
    """The PyTorch network is what was trained, and its source may have been edited."""
    twin = Trained.of(config.updated(_AS_REFERENCE | {"Global.backend": "torch"})).backend
    images = preprocess(prediction_transforms(trained.config), noise(trained.config, 2))
    check_agreement(trained.backend.model, twin.model, np.ascontiguousarray(images))


def _manifest(trained: Trained, model_format: Format, precision: Precision) -> Manifest:
    classifier = classifier_of(trained)
    return Manifest.model_construct(
        network=trained.config.Arch.name,
        format=model_format,
        precision=precision,
        image_shape=classifier.image_shape,
        class_num=classifier.class_num,
        transforms=classifier.transforms,
        class_names=classifier.class_names,
        pixel_levels=classifier.decoding.levels,
    )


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


def _calibration(config: Config, trained: Trained) -> Iterator[np.ndarray]:
    split = config.split("Train")
    limit = min(split.dataset.limit or CALIBRATION_IMAGES, CALIBRATION_IMAGES)
    dataset = trained.training_images().limited(limit)
    log.info("Calibrating on %d training images", len(dataset))
    count, levels = class_count(dataset, config.Arch.class_num), config.Global.pixel_levels
    batches = Batches(dataset, split, count, training=False, levels=levels)
    with closing(batches.epoch()) as stream:
        yield from (batch.images for batch in stream if len(batch))
    report_skipped(batches)
