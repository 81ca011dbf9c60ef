"""Runs gathered into tables: a row for each network, over its seeds."""

import logging
import math
from dataclasses import dataclass
from functools import cached_property
from statistics import mean, median, stdev

from scipy.special import stdtrit

from ppcomo.experiments import naming
from ppcomo.experiments.published import cost_of
from ppcomo.experiments.runs import Run
from ppcomo.models.complexity import Cost

log = logging.getLogger(__name__)
CONFIDENCE = 0.95


@dataclass(frozen=True)
class Sample:
    """One figure for each seed, in per cent."""

    values: list[float]

    @property
    def mean(self) -> float:
        return mean(self.values)

    @property
    def deviation(self) -> float | None:
        return stdev(self.values) if len(self.values) > 1 else None

    @property
    def interval(self) -> tuple[float, float] | None:
        """Student's, for the mean."""
        if (deviation := self.deviation) is None:
            return None
        count = len(self.values)
        half = float(stdtrit(count - 1, (1 + CONFIDENCE) / 2)) * deviation / math.sqrt(count)
        return self.mean - half, self.mean + half


@dataclass
class Row:
    network: str
    variant: str
    runs: dict[int, Run]
    """By seed."""
    baseline: "Row | None" = None
    published: float | None = None

    @property
    def first(self) -> Run:
        return next(iter(self.runs.values()))

    def _top1(self, seed: int) -> float:
        """The last epoch's: picking the best by the test images would flatter it."""
        return 100 * self.runs[seed].metrics[-1]["eval_top1"]

    @property
    def top1(self) -> Sample:
        return Sample([self._top1(seed) for seed in self.runs])

    @property
    def gain(self) -> Sample | None:
        """Over the baseline, seed by seed, for the seeds that both have."""
        if (baseline := self.baseline) is None:
            return None
        seeds = [seed for seed in self.runs if seed in baseline.runs]
        return Sample([self._top1(s) - baseline._top1(s) for s in seeds]) if seeds else None

    @cached_property
    def cost(self) -> Cost | None:
        return cost_of(self.first.config)

    @property
    def images_per_second(self) -> float:
        return median(run.images_per_second for run in self.runs.values())


def rows_of(runs: list[Run], baseline: str) -> list[Row]:
    """`runs` differ only in network, mixing and seed. Gains are on each network's `baseline`."""
    rows: dict[tuple[str, str], Row] = {}
    for run in runs:
        key, seed = (naming.family(run.config), naming.variant(run.config)), run.config.Global.seed
        counted = rows.setdefault(key, Row(*key, {})).runs.setdefault(seed, run)
        if counted is not run:
            log.warning("Leaving out %s: it repeats %s, seed and all", run.folder, counted.folder)
    for row in rows.values():
        variant = ", ".join([baseline, *naming.mixing(row.first.config)])
        row.baseline = None if row.variant == variant else rows.get((row.network, variant))

    networks = [row.network for row in rows.values()]

    def place(row: Row) -> tuple[object, ...]:
        config = row.first.config
        is_plain = naming.architecture(config) == naming.PLAIN
        return networks.index(row.network), naming.mixing(config), not is_plain

    return sorted(rows.values(), key=place)
