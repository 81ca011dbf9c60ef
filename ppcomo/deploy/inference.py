"""`ppcomo infer`: a JSON line for each image, from trained weights or an export."""

import json
import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ppcomo.config.layers import apply_overrides
from ppcomo.config.schema import Config, Infer
from ppcomo.data.classes import is_number, number_of
from ppcomo.data.images import find_images
from ppcomo.data.layout.label_files import LIST_SUFFIXES
from ppcomo.data.transform import Transform, preprocess
from ppcomo.deploy.folder import ExportFolder, Manifest
from ppcomo.deploy.predictor import Classifier, Predictor
from ppcomo.utils.arrays import log_softmax
from ppcomo.utils.errors import UserError
from ppcomo.utils.files import numbered_lines, read_text
from ppcomo.utils.settings import Settings, validate

if TYPE_CHECKING:
    from ppcomo.engine.trained import TrainedModel

log = logging.getLogger(__name__)
_LABEL = re.compile(r"(?<=\S)\s+-?[0-9]{1,9}$")
_NUMBER_AND_NAME = re.compile(r"([0-9]{1,9})\s+(.+)")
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
    if (weights := source.Global.pretrained_model) and ExportFolder(weights).holds_export():
        return _from_export(weights, settings)
    from ppcomo.engine.trained import TrainedModel  # Serving an export starts sooner without it.

    trained = TrainedModel.of(source)
    log.info("Predicting with %s: %s", source.Arch.name, trained.backend.describe())
    predict = trained.backend.predict
    return Classifier(lambda images: np.exp(log_softmax(predict(images))), manifest_of(trained))


def _from_export(folder: Path, settings: Infer) -> Predictor:
    predictor = Predictor(folder)
    if settings.transforms not in (None, predictor.transforms):
        raise UserError(f"Infer.transforms differs from the preprocessing that {folder} carries")
    names_file = settings.PostProcess.class_id_map_file
    predictor.class_names = class_names(names_file, predictor.class_names, predictor.class_num)
    log.info("Predicting with %s: %s", predictor.manifest.network, predictor.describe())
    return predictor


def manifest_of(trained: "TrainedModel") -> Manifest:
    """How the network takes its pictures and names its classes, as its export would say."""
    config = trained.config
    count, transforms = config.Arch.class_num, prediction_transforms(config)
    assert count is not None
    names = class_names(config.Infer.PostProcess.class_id_map_file, trained.class_names, count)
    try:  # The transforms have the last word on the size: some evaluate larger than they train.
        shape = random_batch(config, 1).shape[1:]
    except UserError as error:
        raise UserError(f"the transforms don't suit Global.image_shape: {error}") from None
    return Manifest.model_construct(
        network=config.Arch.name,
        format="paddle",
        precision="fp32",
        image_shape=shape,
        class_num=count,
        transforms=transforms,
        pixel_levels=config.Global.pixel_levels,
        class_names=names,
    )


def random_batch(config: Config, count: int) -> np.ndarray:
    """Random pictures of the config's size, preprocessed, and the same each time."""
    _, height, width = config.Global.image_shape
    pixels = np.random.default_rng(0).integers(256, size=(count, height, width, 3), dtype=np.uint8)
    return preprocess(prediction_transforms(config), pixels)


def prediction_transforms(config: Config) -> list[Transform]:
    """`Infer.transforms`, else those of evaluation."""
    listed = config.Infer.transforms
    return config.evaluation_transforms() if listed is None else listed


def class_names(path: Path | None, recorded: list[str] | None, class_num: int) -> list[str] | None:
    """Those in a `class_id_map_file`, a line `number name` for each, else those recorded."""
    if path is None:
        return recorded
    numerals = [number_of(name) for name in recorded or () if is_number(name)]
    numerals = numerals if len(numerals) == class_num else []
    names: dict[int, str] = {}
    for number, line in numbered_lines(path):
        where = f"{path}, line {number}"
        if not (found := _NUMBER_AND_NAME.fullmatch(line)):
            raise UserError(f"{where}: expected a class number and a name, not {line[:200]!r}")
        if (label := int(found[1])) >= class_num and label not in numerals:
            cause = "The file is for another network" if 0 in names else "Do they start at 1?"
            raise UserError(f"{where}: the classes are 0 to {class_num - 1}, not {label}. {cause}")
        if label in names:
            raise UserError(f"{where}: class {label} is already named {names[label]}")
        names[label] = found[2]
    if not names:
        raise UserError(f"{path} names no classes")
    # Classes from folders such as `7` are what the file calls 7, wherever the network has them.
    numbers = numerals if set(numerals) >= names.keys() else list(range(class_num))
    if strays := names.keys() - set(numbers):
        raise UserError(f"{path}: the classes are 0 to {class_num - 1}, not {max(strays)}")
    if unnamed := class_num - len(names):
        log.warning("%s leaves out %d classes, which keep their names or numbers", path, unnamed)
    before = recorded or list(map(str, numbers))
    after = [names.get(number, name) for number, name in zip(numbers, before, strict=True)]
    known = {name.casefold() for name in recorded or ()}
    for old, new in zip(before, after, strict=True):
        if new.casefold() in known and new.casefold() != old.casefold():
            raise UserError(
                f"{path} gives the name {new} to the class that was trained as {old}. Leave "
                f"class_id_map_file out, or number the classes as the network does: "
                f"{', '.join(f'{n} {name}' for n, name in enumerate(before[:5]))}, ..."
            )
    return after


def images_at(given: str) -> Iterator[str]:
    """A file, a folder's images or a list's, on demand. A place with none is refused at once."""
    path = Path(given).expanduser()
    if not given or not path.exists():
        raise UserError(f"{given or 'an empty path'}: no such file or folder")
    if path.is_dir():
        found = _in_folder(path)
    elif path.suffix.lower() in LIST_SUFFIXES:
        lines = (line[0].strip() for line in re.finditer(r"[^\n]+", read_text(path)))
        found = (_locate(line, path.parent) for line in lines if line)
    else:
        found = iter([str(path)])
    if (first := next(found, None)) is None:
        raise UserError(f"{given} holds no images")
    return chain([first], found)


def _in_folder(folder: Path) -> Iterator[str]:
    others: list[str] = []
    yield from find_images(folder, others.append)
    if others:
        log.info(
            "Left out %d files that aren't readable images, such as %s", len(others), others[0]
        )


def _locate(line: str, folder: Path) -> str:
    """A line is a path, from the list's folder or the current one. A label may follow it."""
    spellings = [_LABEL.sub("", line).strip("\"'").replace("\\", "/"), line]
    places = [str(root / name) for root in (folder, Path()) for name in spellings]
    return next(filter(os.path.isfile, places), places[0])
