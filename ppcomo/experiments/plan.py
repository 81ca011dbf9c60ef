"""Each config's place among the runs that all experiments share, and how far it has come."""

import hashlib
import json
import logging
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ppcomo.config import Config
from ppcomo.errors import UserError
from ppcomo.experiments.identity import defining_settings
from ppcomo.experiments.naming import variant
from ppcomo.experiments.runs import Run

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Data:
    """What is known of a config's data without downloading any."""

    fingerprints: list[int] | None = None
    training_images: int | None = None
    missing: str | None = None
    """Why it can't be read now."""

    @classmethod
    def of(cls, config: Config) -> "Data":
        sources = [config.split("Train").dataset]
        if config.Global.eval_during_train:
            sources.append(config.split("Eval").dataset)
        try:
            datasets = [
                source.model_copy(update={"download": False}).load(
                    config.Global.data_dir, train=source is sources[0]
                )
                for source in sources
            ]
        except UserError as error:
            return cls(missing=str(error))
        return cls([dataset.fingerprint() for dataset in datasets], len(datasets[0]))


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
    return repr([config.Global.data_dir, config.Global.eval_during_train, sources])


def _folder(config: Config, data: Data, pool: Path) -> Path:
    settings = defining_settings(config)
    home = pool / config.split("Train").dataset.name / config.Arch.name
    stem = f"seed{config.Global.seed}"
    place = data.fingerprints or str(config.Global.data_dir)
    digest = hashlib.sha256(json.dumps([settings, place], sort_keys=True).encode()).hexdigest()
    if (own := home / f"{stem}-{digest[:8]}").exists():
        return own
    # The digest differs for a run begun before its data was downloaded, or by an older ppcomo.
    for path in sorted(home.glob(f"{stem}-*/config.yaml")):
        run = _readable(path.parent)
        if run and defining_settings(run.config) == settings and _same_data(run, config, data):
            return run.folder
    return own


def _same_data(run: Run, config: Config, data: Data) -> bool:
    if data.fingerprints and run.fingerprints:
        return data.fingerprints == run.fingerprints
    return run.config.Global.data_dir == config.Global.data_dir


def _readable(folder: Path) -> Run | None:
    """A damaged run counts as not begun: training then mends it, or says why it can't."""
    try:
        return Run.read(folder)
    except UserError as error:
        log.debug("Passing over %s: %s", folder, error)
        return None
