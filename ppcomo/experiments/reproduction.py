"""An experiment from start to end: say what will run, train what is missing, then finish."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ppcomo.config import Config
from ppcomo.experiments.definition import Experiment
from ppcomo.experiments.eta import estimate_seconds, in_words
from ppcomo.experiments.naming import variant
from ppcomo.experiments.plan import Job, plan
from ppcomo.experiments.queue import Outcome
from ppcomo.utils.errors import UserError
from ppcomo.utils.frameworks import require
from ppcomo.utils.tables import markdown_table

log = logging.getLogger(__name__)
SHORT_LIMIT_SECONDS = 60
"""A shorter time limit has no room for timing steps first."""


@dataclass(frozen=True)
class Reproduction:
    experiment: Experiment
    jobs: list[Job]
    folder: Path
    """Where the finishing step writes."""

    @classmethod
    def of(
        cls, experiment: Experiment, configs: Sequence[Config], root: Path, name: str
    ) -> "Reproduction":
        jobs = plan(configs, root / "runs")
        if experiment.skip_missing_data:
            missing = {job.dataset: job.data.missing for job in jobs if job.data.missing}
            for dataset, reason in missing.items():
                log.warning("Leaving out %s, which is not at hand: %s", dataset, reason)
            if not (jobs := [job for job in jobs if not job.data.missing]):
                raise UserError(
                    f"none of the data sets of {name} is at hand. Set Global.data_dir, or add "
                    "-o skip_missing_data=false to download them."
                )
        reproduction = cls(experiment, jobs, root / name)
        for backend in {job.config.Global.backend for job in reproduction.unfinished()}:
            require(backend)
        return reproduction

    def unfinished(self) -> list[Job]:
        return [job for job in self.jobs if not job.is_finished()]

    def describe(self, time_limit: float) -> str:
        """A table of the jobs, and about how long the rest of them will take."""
        seconds = estimate_seconds(self.jobs, may_probe=time_limit >= SHORT_LIMIT_SECONDS)
        rows = []
        for job, needed in zip(self.jobs, seconds, strict=True):
            config, epochs = job.config, job.config.Global.epochs
            time = "?" if needed is None else in_words(needed) if needed else "finished"
            names = [job.dataset, config.Arch.name, variant(config)]
            rows.append(
                [*names, config.Global.seed, f"{epochs - job.epochs_left()}/{epochs}", time]
            )
        table = markdown_table(["data", "model", "variant", "seed", "epochs", "time"], rows, left=3)
        left = self.unfinished()
        summary = f"{len(left)} of {len(self.jobs)} runs to train"
        if total := sum(filter(None, seconds)):
            summary += f": {'more than' if None in seconds else 'about'} {in_words(total)}"
        if missing := list(dict.fromkeys(job.dataset for job in left if job.data.missing)):
            summary += f". Not at hand, and downloaded if possible: {', '.join(missing)}"
        return f"{table}\n\n{summary}."

    def finish(self, outcome: Outcome) -> dict[str, int]:
        """Hand the finished runs to the finishing step, and count how the jobs stand."""
        runs = [run for job in self.jobs if (run := job.run()) and run.finished]
        if runs and not outcome.interrupted:
            self.folder.mkdir(parents=True, exist_ok=True)
            self.experiment.finish(runs, self.folder)
        for job in self.jobs:
            if failure := outcome.failures.get(str(job.config.output_dir)):
                log.error("%s failed: %s", job.label, failure.message)
        failed = len(outcome.failures)
        if left := max(0, len(self.jobs) - len(runs) - failed):
            log.info("Stopped; runs to go: %d. Run the same command to continue.", left)
        return {"finished": len(runs), "failed": failed, "left": left}
