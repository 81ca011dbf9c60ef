"""Runs that were trained alike form a section, and only those are compared."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from ppcomo.config import Config, load_config
from ppcomo.config.layers import shipped_folder
from ppcomo.experiments.identity import defining_settings
from ppcomo.experiments.naming import SIZE_OPTIONS, changed_options
from ppcomo.experiments.published import DATASETS, TOP1
from ppcomo.experiments.report.rows import Row, rows_of
from ppcomo.experiments.runs import Run

Setup = dict[str, Any]
_WITHIN_SECTION = ("Arch.", "Global.seed", "DataLoader.Train.dataset.batch_transform_ops")
_SAME_RECIPE = ("Global.backend", "Global.eval_during_train", "AMP.", "Metric.", "data")
"""Changing these doesn't depart from the paper."""


@dataclass(frozen=True)
class Section:
    dataset: str
    rows: list[Row]
    baseline: str
    """The variant that gains are measured from."""
    departures: list[str] | None
    """From the paper's recipe. None where the paper doesn't have the data set."""
    distinctions: list[str]
    """What else sets it apart from other sections on the same data set."""

    @property
    def comparable(self) -> bool:
        return self.departures == []

    @property
    def title(self) -> str:
        return DATASETS[self.dataset].title if self.dataset in DATASETS else self.dataset

    @property
    def machines(self) -> list[str]:
        runs = [run for row in self.rows for run in row.runs.values()]
        return sorted({machine for run in runs for machine in run.machines})

    def by_network(self) -> dict[str, list[Row]]:
        networks = defaultdict(list)
        for row in self.rows:
            networks[row.network].append(row)
        return networks


def sections_of(runs: Sequence[Run], baseline: str) -> list[Section]:
    groups = _grouped(runs)
    sections = []
    for setup, group in groups:
        dataset, rows = group[0].dataset, rows_of(group, baseline)
        for row in rows:
            row.published = TOP1.get((dataset, row.network, row.variant))
        peers = [other for other, its_runs in groups if its_runs[0].dataset == dataset]
        varying = list(dict.fromkeys(key for peer in peers for key in _differing(setup, peer)))
        departed = None
        if dataset in DATASETS:
            differing = _differing(setup, _paper_setup(dataset))
            departed = [key for key in differing if not key.startswith(_SAME_RECIPE)]
            varying = [key for key in varying if key.startswith(_SAME_RECIPE)]
        departures = None if departed is None else _in_words(departed, setup)
        sections.append(Section(dataset, rows, baseline, departures, _in_words(varying, setup)))
    return sections


def _grouped(runs: Sequence[Run]) -> list[tuple[Setup, list[Run]]]:
    alike: dict[str, tuple[Setup, list[Run]]] = {}
    for run in runs:
        setup = _setup(run.config) | {"training images": run.training_images}
        alike.setdefault(json.dumps(setup, sort_keys=True), (setup, []))[1].append(run)
    groups = []
    for setup, group in alike.values():
        by_data: list[list[Run]] = []
        for run in group:
            if not (same := next((it for it in by_data if _comparable(run, it)), [])):
                by_data.append(same)
            same.append(run)
        for same in by_data:  # The same settings, but other images.
            place = {"data": str(same[0].config.Global.data_dir)} if by_data[1:] else {}
            groups.append((setup | place, same))
    return groups


def _comparable(run: Run, others: list[Run]) -> bool:
    """Not if they had other images, or are one network from different code."""
    ours, name = run.fingerprints, run.config.Arch.name
    return all(
        not (ours and it.fingerprints and not ours.agree(it.fingerprints))
        and not (it.config.Arch.name == name and set(it.code.values()) != set(run.code.values()))
        for it in others
    )


def _setup(config: Config) -> Setup:
    size = {f"Arch.{k}": v for k, v in changed_options(config).items() if k in SIZE_OPTIONS}
    settings = defining_settings(config)
    return size | {k: v for k, v in settings.items() if not k.startswith(_WITHIN_SECTION)}


@cache
def _paper_setup(dataset: str) -> Setup:
    paper = DATASETS[dataset]
    config = load_config(shipped_folder() / f"{paper.config}.yaml", ["Arch.name=ResNet18"])
    return _setup(config) | {"training images": paper.training_images}


def _differing(setup: Setup, other: Setup) -> list[str]:
    """The keys of `setup` that differ, without those that only come with another `name`."""
    keys = [key for key in setup if setup[key] != other.get(key)]
    renamed = tuple(key.removesuffix("name") for key in keys if key.endswith(".name"))
    return [key for key in keys if key in other or not key.startswith(renamed)]


def _in_words(keys: list[str], setup: Setup) -> list[str]:
    def shown(value: Any) -> str:
        if isinstance(value, list) and all(isinstance(item, dict) for item in value):
            return f"[{', '.join(name for item in value for name in item)}]"
        return str(value)

    return [f"{key}={shown(setup[key])}" for key in keys]
