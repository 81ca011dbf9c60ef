"""A job is a config with its folder among the runs that all experiments share."""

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
from ppcomo.experiments.published import cost_of
from ppcomo.experiments.runs import Run
from ppcomo.experiments.variants import dataset, defining_settings, variant
from ppcomo.utils.errors import UserError

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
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


@dataclass(frozen=True, eq=False)
class Job:
    config: Config
    data: Data

    def __str__(self) -> str:
        it = self.config
        return f"{it.Arch.name} ({variant(it)}), {dataset(it)}, seed {it.Global.seed}"

    @cached_property
    def flops(self) -> int:
        return cost.flops if (cost := cost_of(self.config)) else 0

    def run(self) -> Run | None:
        """What its folder holds now."""
        return _readable(self.config.output_dir)

    def finished_run(self) -> Run | None:
        return run if (run := self.run()) and run.finished else None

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
        jobs.setdefault(folder, Job(config.updated({"Global.output_dir": folder}), known_data[key]))
    return _with_older_defaults(list(jobs.values()))


def _with_older_defaults(jobs: list[Job]) -> list[Job]:
    """New runs follow one that began under other defaults, or they could not be compared to it."""
    older = {
        job.data: run
        for job in jobs
        if (run := job.run())
        and defining_settings(run.config) != defining_settings(job.config.settled())
    }
    for number, job in enumerate(jobs):
        if job.data in older and not job.run():
            log.info("%s follows the older defaults of %s", job, older[job.data].folder)
            jobs[number] = Job(job.config.settled(older[job.data].config), job.data)
    return jobs


def with_data_at_hand(jobs: list[Job], experiment: str) -> list[Job]:
    missing = {dataset(job.config): job.data.missing for job in jobs if job.data.missing}
    for name, reason in missing.items():
        log.warning("Leaving out %s, which is not at hand: %s", name, reason)
    if not (jobs := [job for job in jobs if not job.data.missing]):
        raise UserError(
            f"none of the data sets of {experiment} is at hand. Set Global.data_dir, or add "
            "-o skip_missing_data=false to download them."
        )
    return jobs


def _data_key(config: Config) -> str:
    """Configs that agree on this have the same images, however they transform and batch them."""
    handling = {"transform_ops", "batch_transform_ops"}
    sources = [split.dataset for _, split in config.DataLoader if split]
    loaders = [(it.name, it.model_dump(exclude=handling)) for it in sources]
    return repr(vars(config.data_settings()) | {"loaders": loaders, "class_num": None})


def _folder(config: Config, data: Data, pool: Path) -> Path:
    home, stem = pool / dataset(config) / config.Arch.name, f"seed{config.Global.seed}"
    place = data.fingerprints.pictures if data.fingerprints else str(config.Global.data_dir)
    facts = [defining_settings(config), place, sorted(code_of(config).values())]
    digest = hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()
    if (own := home / f"{stem}-{digest[:8]}").exists():
        return own
    # The digest differs for a run begun before its data was downloaded, or by an older ppcomo.
    runs = filter(None, map(_readable, sorted(home.glob(f"{stem}-*"))))
    return next((run.folder for run in runs if _is_run_of(run, config, data)), own)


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
        return Run.read(folder) if (folder / "config.yaml").exists() else None
    except UserError as error:
        log.debug("Passing over %s: %s", folder, error)
        return None
