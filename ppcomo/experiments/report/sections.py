"""Runs that were trained alike form a section, with a row for each variant over its seeds."""

import json
import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import mean, median, stdev
from typing import Any

from scipy.special import stdtrit

from ppcomo.config import Config, load_config
from ppcomo.config.layers import shipped_folder
from ppcomo.experiments import variants
from ppcomo.experiments.published import DATASETS, TOP1, cost_of, title_of
from ppcomo.experiments.runs import Run
from ppcomo.models.complexity import Cost

log = logging.getLogger(__name__)
CONFIDENCE = 0.95
Setup = dict[str, Any]
"""The settings that a section's runs share."""
_WITHIN_SECTION = ("Arch.", "Global.seed", "DataLoader.Train.dataset.batch_transform_ops")
_SAME_RECIPE = ("Global.backend", "Global.eval_during_train", "AMP.", "Metric.", "data")
"""Changing these doesn't depart from the paper."""


class Sample:
    """One figure for each seed, in per cent, and Student's interval for their mean."""

    def __init__(self, values: list[float]) -> None:
        self.values, self.mean = values, mean(values)
        self.deviation = self.interval = None
        if (count := len(values)) > 1:
            self.deviation = stdev(values)
            half = stdtrit(count - 1, (1 + CONFIDENCE) / 2) * self.deviation / math.sqrt(count)
            self.interval = self.mean - float(half), self.mean + float(half)


@dataclass
class Row:
    network: str
    variant: str
    config: Config
    runs: dict[int, Run] = field(default_factory=dict)
    """By seed."""
    baseline: "Row | None" = None

    def _top1(self, seed: int) -> float:
        """The last epoch's: picking the best by the test images would flatter it."""
        return 100 * self.runs[seed].metrics[-1]["eval_top1"]

    @property
    def top1(self) -> Sample:
        return Sample([self._top1(seed) for seed in self.runs])

    @property
    def gain(self) -> Sample | None:
        """Over the baseline, seed by seed, for the seeds that both have."""
        base = self.baseline
        gains = [self._top1(it) - base._top1(it) for it in self.runs if base and it in base.runs]
        return Sample(gains) if gains else None

    @property
    def published(self) -> float | None:
        return TOP1.get((variants.dataset(self.config), self.network, self.variant))

    @cached_property
    def cost(self) -> Cost | None:
        return cost_of(self.config)

    @property
    def images_per_second(self) -> float:
        return median(run.images_per_second for run in self.runs.values())


class Section:
    """One table. Gains are on the variant `baseline`; `peers` are all those on its data set."""

    def __init__(self, runs: list[Run], setup: Setup, peers: list[Setup], baseline: str) -> None:
        self.title, self.baseline = title_of(runs[0].dataset), baseline
        self.rows = _rows(runs, baseline)
        departed, varying = [], [key for peer in peers for key in _differing(setup, peer)]
        if paper := DATASETS.get(runs[0].dataset):
            config = load_config(shipped_folder() / f"{paper.config}.yaml", ["Arch.name=ResNet18"])
            differing = _differing(setup, _setup(config, paper.training_images))
            departed = [key for key in differing if not key.startswith(_SAME_RECIPE)]
            varying = [key for key in varying if key.startswith(_SAME_RECIPE)]
        self.comparable = bool(paper) and not departed
        self.departures = _in_words(departed, setup)
        """From the paper's recipe."""
        self.distinctions = _in_words(varying, setup)
        """What else sets it apart from its peers."""

    @property
    def notes(self) -> list[str]:
        machines = {it for row in self.rows for run in row.runs.values() for it in run.machines}
        sentences = {
            "Not comparable with the paper:": ", ".join(self.departures),
            "With": ", ".join(self.distinctions),
            "Trained": "; ".join(sorted(machines)),
        }
        return [f"{start} {rest}." for start, rest in sentences.items() if rest]

    def by_network(self) -> dict[str, list[Row]]:
        networks = defaultdict(list)
        for row in self.rows:
            networks[row.network].append(row)
        return networks


def sections_of(runs: Sequence[Run], baseline: str) -> list[Section]:
    alike: dict[str, tuple[Setup, list[list[Run]]]] = {}
    for run in runs:
        setup = _setup(run.config, run.training_images)
        _, groups = alike.setdefault(json.dumps(setup, sort_keys=True), (setup, []))
        if not (group := next((it for it in groups if _comparable(run, it)), [])):
            groups.append(group)
        group.append(run)
    tables = [  # Those with the same settings but other images are told apart by their folder.
        (group, setup | {"data": str(group[0].config.Global.data_dir)} if groups[1:] else setup)
        for setup, groups in alike.values()
        for group in groups
    ]
    peers = defaultdict(list)
    for group, setup in tables:
        peers[group[0].dataset].append(setup)
    return [Section(group, setup, peers[group[0].dataset], baseline) for group, setup in tables]


def _setup(config: Config, training_images: int | None) -> Setup:
    options, settings = variants.changed_options(config), variants.defining_settings(config)
    size = {f"Arch.{key}": it for key, it in options.items() if key in variants.SIZE_OPTIONS}
    recipe = {key: it for key, it in settings.items() if not key.startswith(_WITHIN_SECTION)}
    return size | recipe | {"training images": training_images}


def _comparable(run: Run, others: list[Run]) -> bool:
    """Not if they had other images, or are one network from different code."""
    ours, name = run.fingerprints, run.config.Arch.name
    return all(
        not (ours and it.fingerprints and not ours.agree(it.fingerprints))
        and not (it.config.Arch.name == name and set(it.code.values()) != set(run.code.values()))
        for it in others
    )


def _rows(runs: list[Run], baseline: str) -> list[Row]:
    rows: dict[tuple[str, str], Row] = {}
    for run in runs:
        key = variants.family(run.config), variants.variant(run.config)
        row = rows.setdefault(key, Row(*key, run.config))
        if (counted := row.runs.setdefault(run.config.Global.seed, run)) is not run:
            log.warning("Leaving out %s: it repeats %s, seed and all", run.folder, counted.folder)
    for row in rows.values():
        variant = ", ".join([baseline, *variants.mixing(row.config)])
        row.baseline = None if row.variant == variant else rows.get((row.network, variant))
    networks = [row.network for row in rows.values()]

    def place(row: Row) -> tuple[object, ...]:
        is_plain = variants.architecture(row.config) == variants.PLAIN
        return networks.index(row.network), variants.mixing(row.config), not is_plain

    return sorted(rows.values(), key=place)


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

    return [f"{key}={shown(setup[key])}" for key in dict.fromkeys(keys)]
