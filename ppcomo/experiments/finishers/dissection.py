"""The ends of the experiments for the paper's Figs. 6 and 7."""

import json
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from ppcomo.config.schema import Config, Global
from ppcomo.experiments.finisher import FINISHERS, Finisher
from ppcomo.experiments.published import title_of
from ppcomo.experiments.runs import Run
from ppcomo.utils.errors import UserError
from ppcomo.utils.settings import Count, Location

if TYPE_CHECKING:
    from ppcomo.dissect.broden import Broden
    from ppcomo.dissect.images import Images

BRODEN = "broden1_224"


class _Dissecting(Finisher):
    """Compares the last epochs of the networks that were trained on each data set."""

    title: str = "Networks side by side"
    concepts: Location | None = None
    layer: str | None = None
    size: Count | None = None

    def check(self) -> None:
        _ = self._broden

    def __call__(self, runs: Sequence[Run], folder: Path) -> None:
        from ppcomo.dissect.comparison import compare
        from ppcomo.dissect.dissection import dissect
        from ppcomo.dissect.probe import Target, config_of_run, with_distinct_labels

        by_dataset, groups = defaultdict(list), {}
        for run in runs:
            config = config_of_run(run.folder / "latest")
            target = Target(config.Arch.name, config, self.layer, self.size)
            by_dataset[title_of(run.dataset)].append(target)
        for name, targets in by_dataset.items():
            for shown, source in self._sources(targets[0].config).items():
                groups[f"Trained on {name}, shown {shown}"] = dissect(
                    with_distinct_labels(targets), source
                )
        compare(groups, folder, self.title)
        for dissections in groups.values():
            for one in dissections:
                print(json.dumps(one.summary()))

    def _sources(self, config: Config) -> "dict[str, Broden | Images]":
        return {self._broden.images.name: self._broden} if self._broden else {}

    @cached_property
    def _broden(self) -> "Broden | None":
        from ppcomo.dissect.broden import Broden

        usual = Global().data_dir / BRODEN
        return Broden.read(self.concepts or usual) if self.concepts or usual.exists() else None


@FINISHERS.register
class ActivationMaps(_Dissecting):
    """On each data set's test images and, if a concept set is at hand, on that too."""

    def _sources(self, config: Config) -> "dict[str, Broden | Images]":
        from ppcomo.dissect.images import Images

        return {"its test images": Images.for_evaluation(config), **super()._sources(config)}


@FINISHERS.register
class ConceptCounts(_Dissecting):
    def check(self) -> None:
        if not self._broden:
            raise UserError(
                f"counting concepts needs a concept set. Put Broden in {Global().data_dir / BRODEN}"
                ", or add -o finish.concepts=DIR."
            )
