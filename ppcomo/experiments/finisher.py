"""What is done with an experiment's runs once they are trained. The steps are in `finishers/`."""

from collections.abc import Sequence
from pathlib import Path

from ppcomo.config import Config
from ppcomo.experiments.runs import Run
from ppcomo.utils.registry import Component, Components

FINISHERS = Components("finishing step", "ppcomo.experiments.finishers")


class Finisher(Component):
    """An experiment's `finish`. Its fields can be set there, or with `-o finish.key=value`."""

    def check(self) -> None:
        """Refuse now, before any training, whatever would make the step fail afterwards."""

    def check_configs(self, configs: Sequence[Config]) -> None:
        """Likewise for what depends on the runs to come. A dry run calls this too."""

    def __call__(self, runs: Sequence[Run], folder: Path) -> None:
        """`runs` are the finished ones, at least one, in the experiment's order."""
        raise NotImplementedError
