"""A run's folder, read back: its config, its curves and its records."""

import json
import logging
import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import median
from typing import Any

from ppcomo.config import Config, load_config
from ppcomo.engine.inputs import Fingerprints
from ppcomo.engine.run_record import RunRecord
from ppcomo.utils.errors import UserError
from ppcomo.utils.files import numbered_lines
from ppcomo.weights.formats import read_pickle

log = logging.getLogger(__name__)
_FIGURES = {"epoch", "train_loss", "train_top1", "eval_loss", "eval_top1", "images_per_second"}


@dataclass(frozen=True)
class Run:
    folder: Path
    config: Config
    metrics: list[dict[str, Any]]
    """The lines of metrics.jsonl."""

    @classmethod
    def read(cls, folder: Path) -> "Run":
        return cls(folder, load_config(folder / "config.yaml"), _read_metrics(folder))

    @property
    def dataset(self) -> str:
        return self.config.split("Train").dataset.name

    @property
    def finished(self) -> bool:
        """It has trained all its epochs, or was ended early by its own rule."""
        ended = len(self.metrics) >= self.config.Global.epochs or self._record.finished
        return ended and bool(self.metrics)

    @property
    def images_per_second(self) -> float:
        """The median epoch's, since the first also pays for compilation."""
        return median(line["images_per_second"] for line in self.metrics)

    @property
    def training_images(self) -> int | None:
        return self._record.training_images

    @property
    def setups(self) -> list[str]:
        """Of each start or resumption, as in `in float32 with Paddle 3.3.1 on the cpu`."""
        return self._record.setups

    @property
    def fingerprints(self) -> Fingerprints | None:
        """Unknown without a checkpoint."""
        return Fingerprints.stored_in(self._progress) if self._progress else None

    @property
    def scored_its_training_images(self) -> bool:
        """Format 1 did, if only the section `Eval` had a `holdout`."""
        train, scored = (it and it.dataset.holdout for _, it in self.config.DataLoader)
        return bool(scored and not train and self._progress and "pictures" not in self._progress)

    @property
    def code(self) -> dict[str, str]:
        return self._progress.get("code", {})

    @cached_property
    def _progress(self) -> dict[str, Any]:
        path = self.folder / "latest.pdstates"
        return read_pickle(path)[0] | {"inventory": None} if path.exists() else {}

    @cached_property
    def _record(self) -> RunRecord:
        return RunRecord.read(self.folder)


def read_runs(folder: Path) -> list[Run]:
    """`folder`'s run, or those at any depth under it, if the imported parts suit their configs."""
    runs, errors = [], []
    for place in (it.parent for it in sorted(folder.rglob("metrics.jsonl"))):
        if (path := place / "config.yaml").exists():
            try:
                config = load_config(path)
            except UserError as error:
                errors.append(error)
            else:
                runs.append(Run(place, config, _read_metrics(place)))
    if errors and not runs:
        raise errors[0]
    for cause in errors:
        log.warning("Leaving out a run: %s", cause)
    return runs


def _read_metrics(folder: Path) -> list[dict[str, Any]]:
    path, lines = folder / "metrics.jsonl", []
    for number, text in numbered_lines(path) if path.exists() else ():
        try:
            line = json.loads(text)
        except ValueError:
            line = None
        if not _is_epoch(line):
            raise UserError(f"{path}, line {number}: not an epoch's figures")
        lines.append(line)
    return lines


def _is_epoch(line: Any) -> bool:
    def is_figure(key: str) -> bool:
        if (value := line.get(key)) is None:
            return key.startswith("eval_")
        return isinstance(value, int | float) and math.isfinite(value)

    return isinstance(line, dict) and all(map(is_figure, _FIGURES))
