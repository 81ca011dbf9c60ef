"""What a run tells: PaddleClas's figures in the log, and VisualDL's curves."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ppcomo.engine.metrics import Tally
from ppcomo.frameworks import is_installed

log = logging.getLogger(__name__)


def figures(values: Mapping[str, float]) -> str:
    return ", ".join(f"{name}: {value:.5f}" for name, value in values.items())


def log_evaluation(epoch: int, tally: Tally) -> None:
    scores = figures({"CELoss": tally.loss, "loss": tally.loss, **tally.accuracies()})
    log.info("[Eval][Epoch %d][Avg]%s", epoch, scores)


class Curves:
    """One point an epoch in `vdl/`. It is drawn anew from the history, so none comes twice."""

    def __init__(self, folder: Path, history: list[dict[str, Any]], *, wanted: bool) -> None:
        self._writer = None
        if wanted and not is_installed("visualdl"):
            log.info("VisualDL is not installed, so the curves are in metrics.jsonl alone")
        elif wanted:
            from visualdl import LogWriter

            (folder / "vdlrecords.ppcomo.log").unlink(missing_ok=True)
            self._writer = LogWriter(str(folder), file_name="vdlrecords.ppcomo.log")
        for line in history:
            self.add(line)

    def add(self, line: dict[str, Any]) -> None:
        if self._writer:
            for name, value in line.items():
                if name != "epoch" and value is not None:
                    self._writer.add_scalar(name, value, line["epoch"])
            self._writer.flush()

    def close(self) -> None:
        if self._writer:
            self._writer.close()
