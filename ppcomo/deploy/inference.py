"""`ppcomo infer`: a JSON line for each image, from trained weights or an export."""

import json
import logging
from collections.abc import Sequence
from contextlib import closing
from itertools import chain
from pathlib import Path

from ppcomo.config.layers import apply_overrides
from ppcomo.config.schema import Config, Infer
from ppcomo.deploy.classifier import Classifier
from ppcomo.deploy.folder import is_export
from ppcomo.deploy.labels import class_names
from ppcomo.deploy.listing import images_at
from ppcomo.deploy.predictor import Predictor
from ppcomo.utils.errors import UserError
from ppcomo.utils.settings import Settings, validate

log = logging.getLogger(__name__)
_Infer = Infer


class Prediction(Settings):
    """All that `-o` can set when there is no config."""

    Infer: _Infer = _Infer()


def infer_settings(overrides: Sequence[str]) -> Infer:
    tree: dict[str, object] = {}
    apply_overrides(tree, overrides)
    return validate(Prediction, tree).Infer


def infer(source: Config | Path, settings: Infer, places: Sequence[str]) -> None:
    """Print the answers as they come. Unfit files are named, and fail the command at its end."""
    if not (places := places or ([settings.infer_imgs] if settings.infer_imgs else [])):
        raise UserError(
            "no images were given. Add -o Infer.infer_imgs=PATH: a file, folder or list"
        )
    paths = chain.from_iterable([images_at(place) for place in places])
    classifier, failed = _classifier(source, settings), 0

    def report(error: UserError) -> None:
        nonlocal failed
        failed += 1
        log.error("%s", error)

    batches = classifier.batches(paths, settings.PostProcess.topk, settings.batch_size, report)
    with closing(batches):
        for answers in batches:
            print("".join(f"{json.dumps(answer)}\n" for answer in answers), end="", flush=True)
    if failed:
        raise UserError(f"{failed} image{'s' * (failed > 1)} got no answer, as listed above")


def _classifier(source: Config | Path, settings: Infer) -> Classifier:
    if isinstance(source, Path):
        return _from_export(source, settings)
    if (weights := source.Global.pretrained_model) and is_export(weights):
        return _from_export(weights, settings)
    from ppcomo.deploy.checkpoints import classifier_of
    from ppcomo.engine.trained import Trained

    trained = Trained.of(source)
    log.info("Predicting with %s: %s", source.Arch.name, trained.backend.describe())
    return classifier_of(trained)


def _from_export(folder: Path, settings: Infer) -> Predictor:
    predictor = Predictor(folder)
    if settings.transforms not in (None, predictor.transforms):
        raise UserError(f"Infer.transforms differs from the preprocessing that {folder} carries")
    names_file = settings.PostProcess.class_id_map_file
    predictor.class_names = class_names(names_file, predictor.class_names, predictor.class_num)
    log.info("Predicting with %s: %s", predictor.manifest.network, predictor.describe())
    return predictor
