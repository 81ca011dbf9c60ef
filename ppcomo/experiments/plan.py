"""Each config's place among the runs that all experiments share, and how far it has come."""

import hashlib
import json
import logging
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ppcomo.config import Config
from ppcomo.data.splits import Splitter
from ppcomo.engine.code import changed_files, code_of
from ppcomo.engine.inputs import Fingerprints
from ppcomo.experiments.identity import defining_settings
from ppcomo.experiments.naming import variant
from ppcomo.experiments.runs import Run
from ppcomo.utils.errors import UserError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Data:
    """What is known of a config's data without downloading any."""

    fingerprints: Fingerprints | None = None
    training_images: int | None = None
    missing: str | None = None
    """Why it can't be read now."""

    @classmethod
    def of(cls, config: Config) -> "Data":
        offline = {
            f"DataLoader.{name}.dataset.download": False
            for name, split in config.DataLoader
            if split and "download" in type(split.dataset).model_fields
        }
        try:
            splits = Splitter(config.updated(offline).data_settings(), quiet=True).for_training()
        except UserError as error:
            return cls(missing=str(error))
        return cls(Fingerprints.of(splits), len(splits.train))


@dataclass(frozen=True)
class Job:
    config: Config
    data: Data

    @property
    def dataset(self) -> str:
        return self.config.split("Train").dataset.name

    @cached_property
    def label(self) -> str:
        config = self.config
        return f"{config.Arch.name} ({variant(config)}), {self.dataset}, seed {config.Global.seed}"

    def run(self) -> Run | None:
        """What its folder holds now."""
        folder = self.config.output_dir
        return _readable(folder) if (folder / "config.yaml").exists() else None

    def is_finished(self) -> bool:
        return bool((run := self.run()) and run.finished)

    def epochs_left(self) -> int:
        run, epochs = self.run(), self.config.Global.epochs
        return epochs if run is None else 0 if run.finished else epochs - len(run.metrics)


def plan(configs: Iterable[Config], pool: Path) -> list[Job]:
    """A job for each distinct config, in the folder under `pool` that has or will have its run."""
    known_data: dict[str, Data] = {}
    jobs: dict[Path, Job] = {}
    for config in configs:
        if (key := _data_key(config)) not in known_data:
            known_data[key] = Data.of(config)
        folder = _folder(config, known_data[key], pool)
        placed = config.updated({"Global.output_dir": str(folder)})
        jobs.setdefault(folder, Job(placed, known_data[key]))
    return list(jobs.values())


def _data_key(config: Config) -> str:
    handling = {"transform_ops", "batch_transform_ops"}
    sources = [
        (split.dataset.name, split.dataset.model_dump(exclude=handling))
        for _, split in config.DataLoader
        if split
    ]
    splitting = {
        "data_dir",
        "eval_during_train",
        "early_stop_patience",
        "image_column",
        "label_column",
    }
    return repr([config.Global.model_dump(include=splitting), sources])


def _folder(config: Config, data: Data, pool: Path) -> Path:
    settings = defining_settings(config)
    home = pool / config.split("Train").dataset.name / config.Arch.name
    stem = f"seed{config.Global.seed}"
    place = data.fingerprints.pictures if data.fingerprints else str(config.Global.data_dir)
    facts = json.dumps([settings, place, sorted(code_of(config).values())], sort_keys=True)
    digest = hashlib.sha256(facts.encode()).hexdigest()
    if (own := home / f"{stem}-{digest[:8]}").exists():
        return own
    # The digest differs for a run begun before its data was downloaded, or by an older ppcomo.
    for path in sorted(home.glob(f"{stem}-*/config.yaml")):
        run = _readable(path.parent)
        if run and _is_run_of(run, config, data):
            return run.folder
    return own


def _is_run_of(run: Run, config: Config, data: Data) -> bool:
    if defining_settings(run.config) != defining_settings(config.settled(run.config)):
        return False
    if changed_files(run.code, code_of(config)):
        return False
    if data.fingerprints and run.fingerprints:
        return data.fingerprints.agree(run.fingerprints)
    return run.config.Global.data_dir == config.Global.data_dir


def _readable(folder: Path) -> Run | None:
    """A damaged run counts as not begun: training then mends it, or says why it can't."""
    try:
        return Run.read(folder)
    except UserError as error:
        log.debug("Passing over %s: %s", folder, error)
        return None
