"""The usual end of an experiment: what `ppcomo report` writes."""

from collections.abc import Sequence
from pathlib import Path

from ppcomo.experiments.finisher import FINISHERS, Finisher
from ppcomo.experiments.runs import Run


@FINISHERS.register
class Report(Finisher):
    title: str = "Results"

    def __call__(self, runs: Sequence[Run], folder: Path) -> None:
        from ppcomo.experiments.report import write_report

        print(write_report(runs, folder, self.title))
