"""Measuring training steps without making a GPU wait for the host."""

import logging
import math
from datetime import timedelta
from time import perf_counter
from typing import Any

import numpy as np
from tqdm import tqdm

from ppcomo.backends import Backend
from ppcomo.config import Config
from ppcomo.engine.progress import Progress
from ppcomo.engine.reporting import figures
from ppcomo.errors import RunError

log = logging.getLogger(__name__)
SETTLE_EVERY_SECONDS = 2


class Diverged(RunError):
    def __init__(self, symptom: str) -> None:
        super().__init__(
            f"training diverged: {symptom}. The last checkpoint is untouched. "
            "Try a lower learning rate or a longer warm-up, in a new Global.output_dir."
        )


class Meter:
    """Keeps `progress.tally` and `progress.seconds`, and writes PaddleClas's `[Train]` lines.

    Logits stay on their device until `settle` fetches and counts them.
    """

    def __init__(self, backend: Backend, config: Config, progress: Progress, steps: int) -> None:
        self._backend, self._config, self._progress, self._steps = backend, config, progress, steps
        self._pending: list[tuple[Any, np.ndarray, np.ndarray]] = []
        self.start()

    def start(self) -> None:
        """Start the clock, which doesn't run between epochs."""
        self._settled_at = self._idle_since = perf_counter()
        self._open_window()

    def _open_window(self) -> None:
        progress = self._progress
        self._window = (progress.seconds, progress.step, progress.tally.images)
        self._waited = 0.0

    def progress_bar(self) -> tqdm:
        total = self._config.Global.epochs * self._steps
        return tqdm(None, "Training", total, initial=self._steps_done(), unit="step", disable=None)

    def _steps_done(self) -> int:
        return self._progress.epoch * self._steps + self._progress.step

    def batch_arrived(self) -> None:
        self._waited += perf_counter() - self._idle_since

    def add(self, logits: Any, targets: np.ndarray, labels: np.ndarray) -> None:
        self._pending.append((logits, targets, labels))

    def step_done(self, lr: float) -> None:
        if (self._progress.step - 1) % self._config.Global.print_batch_step == 0:
            self.settle()
            self._log_step(lr)
        elif perf_counter() - self._settled_at > SETTLE_EVERY_SECONDS:
            self.settle()
        self._idle_since = perf_counter()

    def settle(self) -> None:
        progress = self._progress
        for logits, targets, labels in self._pending:
            progress.tally.add(self._backend.to_numpy(logits), targets, labels)
        self._pending.clear()
        if not math.isfinite(progress.tally.loss):
            raise Diverged(f"the loss is NaN by step {progress.step} of epoch {progress.epoch + 1}")
        now = perf_counter()
        progress.seconds += now - self._settled_at
        self._settled_at = now

    def log_epoch(self) -> None:
        log.info("%s[Avg]%s", self._heading(), self._scores())

    def _log_step(self, lr: float) -> None:
        progress, optimizer = self._progress, self._config.Optimizer
        assert optimizer is not None
        now = (progress.seconds, progress.step, progress.tally.images)
        seconds, steps, images = (a - b for a, b in zip(now, self._window, strict=True))
        steps_left = self._config.Global.epochs * self._steps - self._steps_done()
        log.info(
            "%s[Iter: %d/%d]lr(%s): %.8f, %s, batch_cost: %.5fs, reader_cost: %.5f, "
            "ips: %.5f samples/s, eta: %s",
            *(self._heading(), progress.step - 1, self._steps, optimizer.lr.name, lr),
            *(self._scores(), seconds / steps, self._waited / steps, images / seconds),
            timedelta(seconds=int(steps_left * seconds / steps)),
        )
        self._open_window()

    def _heading(self) -> str:
        return f"[Train][Epoch {self._progress.epoch + 1}/{self._config.Global.epochs}]"

    def _scores(self) -> str:
        tally = self._progress.tally
        return figures({**tally.accuracies(), "CELoss": tally.loss, "loss": tally.loss})
