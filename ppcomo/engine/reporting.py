"""What a run tells: PaddleClas's figures in the log, and VisualDL's curves."""

import logging
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ppcomo.config import Config
from ppcomo.metric import RunningMetrics
from ppcomo.utils.frameworks import is_installed

log = logging.getLogger(__name__)


def figures(values: Mapping[str, float]) -> str:
    return ", ".join(f"{name}: {value:.5f}" for name, value in values.items())


def log_evaluation(epoch: int, tally: RunningMetrics, config: Config) -> None:
    scores = figures(
        {config.Loss.Eval[0].name: tally.loss, "loss": tally.loss, **tally.accuracies()}
    )
    log.info("[Eval][Epoch %d][Avg]%s", epoch, scores)


class VisualDLWriter:
    """One point an epoch in `vdl/`. It is drawn anew from the history, so none comes twice."""

    def __init__(self, folder: Path, *, wanted: bool) -> None:
        self._file = folder / "vdlrecords.ppcomo.log"
        self._wanted = wanted and is_installed("visualdl")
        self._drawn = 0
        if wanted and not self._wanted:
            log.info("VisualDL is not installed, so the curves are in metrics.jsonl alone")

    def draw(self, history: list[dict[str, Any]]) -> None:
        if not self._wanted:
            return
        # Not through LogWriter, whose thread dies on a full disk and leaves its caller waiting.
        from visualdl.component.base_component import scalar
        from visualdl.writer.record_writer import RecordWriter

        now = round(time.time() * 1000)
        self._file.parent.mkdir(exist_ok=True)
        with self._file.open("ab" if self._drawn else "wb") as file:
            for line in history[self._drawn :]:
                for name, value in line.items():
                    if name != "epoch" and value is not None:
                        # One group of tags, since VisualDL unfolds only the first.
                        point = scalar(f"epoch/{name}", value, line["epoch"], now)
                        RecordWriter(file).write(point.SerializeToString())
        self._drawn = len(history)
