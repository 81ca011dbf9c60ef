"""A config's network with trained weights in it, as every command but `train` needs it."""

import logging
from dataclasses import dataclass, replace

from ppcomo.backends import Backend, create_backend
from ppcomo.config import Config
from ppcomo.data.identity import Inventory, content_fingerprint
from ppcomo.data.source import Dataset
from ppcomo.data.splits import Splitter
from ppcomo.data.transform import output_shape
from ppcomo.engine import format_1
from ppcomo.engine.code import changed_files, code_of, network_code
from ppcomo.engine.inputs import warn_of_clipping
from ppcomo.models.loading import load_file
from ppcomo.utils.errors import UserError
from ppcomo.weights.checkpoint import progress_beside
from ppcomo.weights.formats import WeightsFile, read_weights
from ppcomo.weights.record import Preprocessing

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainedModel:
    config: Config
    """With the classes, the size and the preprocessing that the weights were trained with."""
    backend: Backend
    file: WeightsFile

    @classmethod
    def of(cls, config: Config) -> "TrainedModel":
        config, file = as_trained(config)
        backend = create_backend(config)
        load_file(backend.model, file)
        _check_code(file, config)
        return cls(config, backend, replace(file, arrays={}))

    @property
    def class_names(self) -> list[str] | None:
        return self.file.record.class_names

    def scored_images(self) -> Dataset:
        return scored_images(self.config, self.file)

    def training_images(self) -> Dataset:
        past = _inventory(self.config, self.file)
        return Splitter(self.config.data_settings(), past, self.class_names).for_calibration()


def as_trained(config: Config) -> tuple[Config, WeightsFile]:
    if (path := config.Global.pretrained_model or config.Global.checkpoints) is None:
        raise UserError(
            "no weights were given. Add -o Global.pretrained_model="
            f"{config.output_dir / 'best_model'}, or another file's path."
        )
    file = read_weights(path)
    return config_for_weights(file, config), file


def _check_code(file: WeightsFile, config: Config) -> None:
    then, now = file.record.code, network_code(config)
    if then and not now:
        raise UserError(
            f"{file.path} was trained with your own code in {', '.join(then)}, and is another "
            "network without it. Add --import for that file, or make that edit again."
        )
    if progress := progress_beside(file):  # It knows the transforms' code too.
        now |= (used := code_of(config))
        then = then | {name: it for name, it in progress.get("code", {}).items() if name in used}
    if file.record.trained_on and (changed := changed_files(then, now)):
        log.warning(
            "The code in %s is not what these weights were trained with", ", ".join(changed)
        )


def scored_images(config: Config, file: WeightsFile) -> Dataset:
    """The config's evaluation images, without any that these weights were trained on."""
    dataset = Splitter(
        config.data_settings(), _inventory(config, file), file.record.class_names
    ).for_scoring()
    warn_of_clipping(dataset, config.Global.pixel_levels)
    return dataset


def _inventory(config: Config, file: WeightsFile) -> Inventory:
    record, progress = file.record, progress_beside(file)
    if progress:
        is_own = not config.split("Eval").dataset.standard_split
        if record.format == 1 and file.path.stem == "best_model" and is_own:
            log.info(
                "This run picked best_model on test/ if there was one, which flatters it there"
            )
        return format_1.inventory(progress, config, record.class_names, file.path.parent)
    splitter = Splitter(config.data_settings(), class_names=record.class_names, quiet=True)
    if not (record.checkpoint or record.trained_on) or not splitter.scores_held_out():
        return Inventory()
    splits = splitter.for_training()
    if content_fingerprint(splits.train) != record.trained_on:
        raise UserError(
            f"can't tell which of these images {file.path} was trained on. Put its .pdstates "
            "file beside it, or name images that it has never seen: "
            "-o DataLoader.Eval.dataset.image_root=FOLDER"
        )
    return splits.inventory


def config_for_weights(file: WeightsFile, config: Config) -> Config:
    """The config with what it leaves to the weights: the classes, the size and the transforms."""
    biases = [file.arrays[key] for key in ("head.fc.bias", "fc.bias") if key in file.arrays]
    count = config.Arch.class_num or file.record.class_num or (biases and biases[0].size)
    if not count:
        raise UserError(f"{file.path} doesn't say how many classes it has; set Arch.class_num")
    config = config.updated({"Arch.class_num": count})
    if trained := preprocessing_of(file):
        return _preprocessing_as(trained, config)
    if file.record.format == 1:
        return config.with_default_transforms(
            {"Global.transforms": config.Global.transforms or "crop_and_flip"}
        )
    return config


def preprocessing_of(file: WeightsFile) -> Preprocessing | None:
    if not file.record.preprocessing and (progress := progress_beside(file)):
        return format_1.preprocessing(progress["config"])
    return file.record.preprocessing


def _preprocessing_as(trained: Preprocessing, config: Config) -> Config:
    """Transforms that the config lists stay, as does a size that was asked for outright."""
    settings, shape = config.Global, trained.image_shape
    result = config.with_default_transforms(
        {
            "Global.image_shape": shape,
            "Global.transforms": settings.transforms or trained.preset,
            "Global.pixel_levels": settings.pixel_levels or trained.pixel_levels,
        }
    )
    key = "DataLoader.Eval.dataset.transform_ops" if config.DataLoader.Eval else "Infer.transforms"
    is_default = result.evaluation_transforms() == result.default_transforms("Eval")
    is_asked = (
        settings.eval_shape not in (None, shape) or result.Global.transforms != trained.preset
    )
    try:
        as_trained = result.updated({key: trained.transforms})
    except UserError:  # They name a transform of the user's, which isn't imported.
        if is_default and not is_asked:
            raise
        return result
    result = as_trained if is_default and not is_asked else result
    before, now = (output_shape(it.evaluation_transforms(), shape) for it in (as_trained, result))
    if before != now:
        log.warning("The weights were trained for %s pixels, and get %s", _size(before), _size(now))
    elif settings.eval_shape not in (None, shape, now):
        raise UserError(
            f"the config's transforms give {_size(now)} pixels whatever Global.image_shape says; "
            "change their sizes in DataLoader.Eval.dataset.transform_ops"
        )
    elif settings.image_shape != shape:
        log.info(
            "Images are %s pixels, as in training; -o Global.image_shape changes that", _size(now)
        )
    return result


def _size(shape: tuple[int, ...]) -> str:
    return f"{shape[2]} x {shape[1]}"
