"""The usual end of an experiment: what `ppcomo report` writes."""

import logging
from collections.abc import Sequence
from pathlib import Path

from ppcomo.config import Config
from ppcomo.experiments.finisher import FINISHERS, Finisher
from ppcomo.experiments.runs import Run
from ppcomo.experiments.variants import PLAIN, baselines
from ppcomo.utils.errors import UserError, suggest

log = logging.getLogger(__name__)


@FINISHERS.register
class Report(Finisher):
    title: str = "Results"
    baseline: str = PLAIN
    """What gains are measured from, as the table names it."""

    def check_configs(self, configs: Sequence[Config]) -> None:
        if not self._is_among(names := baselines(configs)):
            hint = suggest(self.baseline, names)
            raise UserError(f"finish.baseline: no run is of the variant {self.baseline}. {hint}")

    def __call__(self, runs: Sequence[Run], folder: Path) -> None:
        from ppcomo.experiments.report import write_report

        if not (ready := self._is_among(baselines(run.config for run in runs))):
            log.warning("No run of the baseline, %s, has finished yet", self.baseline)
        print(write_report(runs, folder, self.title, self.baseline if ready else PLAIN))

    def _is_among(self, names: list[str]) -> bool:
        """The table may add details to a name, in brackets."""
        return self.baseline in names or self.baseline.rpartition(" (")[0] in names
