"""Runs that were trained alike form a section, with a row for each variant over its seeds."""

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
from ppcomo.engine.code import OPERATOR_AS_SHIPPED
from ppcomo.experiments import variants
from ppcomo.experiments.published import DATASETS, TOP1, cost_of, title_of
from ppcomo.experiments.runs import Run
from ppcomo.models.complexity import Cost
from ppcomo.optimizer import Optimizer
from ppcomo.utils.errors import UserError

log = logging.getLogger(__name__)
CONFIDENCE = 0.95
Setup = dict[str, Any]
"""The settings that a section's runs share."""
_WITHIN_SECTION = (
    *("Arch.", "Global.seed", "DataLoader.Train.dataset.batch_transform_ops"),
    *(f"Optimizer.{key}" for key in variants.CLIPPING),
)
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
    config: Config
    details: str
    runs: dict[int, Run] = field(default_factory=dict)
    """By seed."""
    baseline: "Row | None" = None

    @property
    def network(self) -> str:
        return variants.family(self.config)

    @cached_property
    def name(self) -> str:
        return variants.name(self.config) + self.details

    @cached_property
    def variant(self) -> str:
        return ", ".join([self.name, *variants.mixing(self.config)])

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
        self.rows = _rows(runs, setup)
        for row in self.rows:
            row.baseline = _baseline_of(row, self.rows, baseline)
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
        machines = {it for row in self.rows for run in row.runs.values() for it in run.setups}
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
    tables = _tables(runs)
    setups = [setup for setup, _ in tables]
    tables = [  # Those with the same settings but other images are told apart by their folder.
        (it | {"data": str(group[0].config.Global.data_dir)} if setups.count(it) > 1 else it, group)
        for it, group in sorted(tables, key=lambda table: setups.index(table[0]))
    ]
    peers = defaultdict(list)
    for setup, group in tables:
        peers[group[0].dataset].append(setup)
    return [Section(group, setup, peers[group[0].dataset], baseline) for setup, group in tables]


def _tables(runs: Sequence[Run]) -> list[tuple[Setup, list[Run]]]:
    """A run with replaced parts joins each table that it differs from only in those parts."""
    tables: list[tuple[Setup, list[Run]]] = []
    runs = sorted(runs, key=lambda it: (len(_free(it)), len(variants.replaced_parts(it.config))))
    for run in runs:  # Baselines come first, so that each table has their settings.
        setup, free = _setup(run.config, run.training_images), _free(run)
        fitting = [
            group
            for other, group in tables
            if _without(free, setup) == _without(free, other) and _comparable(run, group)
        ]
        network = variants.family(run.config)
        related = [it for it in fitting if any(variants.family(r.config) == network for r in it)]
        for group in related if related and variants.replaced_parts(run.config) else fitting[:1]:
            group.append(run)
        if not fitting:
            tables.append((setup, [run]))
    return tables


def _free(run: Run) -> tuple[str, ...]:
    """The sections of the config in which it may differ from its table."""
    parts = variants.replaced_parts(run.config)
    return tuple(key.partition(".")[0] for key in parts if not key.startswith("Arch."))


def _without(prefixes: tuple[str, ...], setup: Setup) -> Setup:
    return {key: value for key, value in setup.items() if not key.startswith(prefixes)}


def _setup(config: Config, training_images: int | None) -> Setup:
    """Without what the labels tell."""
    options, parts = variants.changed_options(config), variants.replaced_parts(config)
    size = {f"Arch.{key}": it for key, it in options.items() if key in variants.SIZE_OPTIONS}
    recipe = _without(_WITHIN_SECTION, variants.defining_settings(config))
    if "Loss.Train" in parts:
        recipe = _without(("Loss.",), recipe)
    if "Optimizer" in parts:
        common = tuple(f"Optimizer.{key}" for key in Optimizer.model_fields)
        own = [key for key in recipe if key.startswith("Optimizer.") and not key.startswith(common)]
        recipe = {key: value for key, value in recipe.items() if key not in own}
    return size | recipe | {"training images": training_images}


def _comparable(run: Run, others: list[Run]) -> bool:
    """Not if they had other images, or are one network from different code."""
    ours, name = run.fingerprints, run.config.Arch.name
    return all(
        not (ours and it.fingerprints and not ours.agree(it.fingerprints))
        and (it.config.Arch.name != name or _same_network_code(run, it))
        for it in others
    )


def _same_network_code(run: Run, other: Run) -> bool:
    """Replaced parts bring code that the `other` run, which has no more of them, may lack."""
    ours, theirs = set(run.code.values()), set(other.code.values())
    if ours == theirs or not variants.replaced_parts(run.config):
        return ours == theirs
    same_operator = all(run.code.get(it) == other.code.get(it) for it in OPERATOR_AS_SHIPPED)
    return same_operator and (theirs < ours or bool(variants.replaced_parts(other.config)))


def _rows(runs: list[Run], setup: Setup) -> list[Row]:
    namesakes = defaultdict(list)
    for run in runs:
        namesakes[variants.family(run.config), variants.variant(run.config)].append(run)
    rows: dict[tuple[str, str], Row] = {}
    for group in namesakes.values():
        for run in group:
            row = Row(run.config, _details(run, group, setup))
            row = rows.setdefault((row.network, row.variant), row)
            if (first := row.runs.setdefault(run.config.Global.seed, run)) is not run:
                log.warning("Leaving out %s: it repeats %s, seed and all", run.folder, first.folder)
    networks = [row.network for row in rows.values()]

    def place(row: Row) -> tuple[object, ...]:
        is_plain = variants.architecture(row.config) == variants.PLAIN
        return networks.index(row.network), variants.mixing(row.config), not is_plain

    return sorted(rows.values(), key=place)


def _details(run: Run, namesakes: list[Run], setup: Setup) -> str:
    """What a label leaves out: its optimiser's own rate or decay, and the version of its code."""
    words = [
        f"{key.removeprefix('Optimizer.')}={value}"
        for key, value in _setup(run.config, run.training_images).items()
        if (key, value) not in setup.items()
    ]
    for file, digest in run.code.items():
        if any(digest not in it.code.values() for it in namesakes):
            words.append(f"{file} {digest[:8]}")
    return f" ({', '.join(words)})" if words else ""


def _baseline_of(row: Row, rows: list[Row], baseline: str) -> Row | None:
    """The one of that name; failing that, the one that also has the row's loss, and so on."""
    mixing = variants.mixing(row.config)
    rows = [it for it in rows if it.network == row.network and variants.mixing(it.config) == mixing]
    changed_alike = ", ".join([baseline, *variants.changes(row.config)]) + row.details
    for found in (
        [it for it in rows if it.name == baseline],
        [it for it in rows if variants.name(it.config) == baseline],
        [it for it in rows if it.name == changed_alike],
    ):
        if len(found) > 1:
            names = " or ".join(it.name for it in found)
            raise UserError(f"the baseline {baseline} could be {names}; name one in full")
        if found:
            return None if found[0] is row else found[0]
    return None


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
