"""Measuring training steps without making a GPU wait for the host."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from time import perf_counter
from typing import Any

import numpy as np
from tqdm import tqdm

from ppcomo.backends import Backend
from ppcomo.engine.inputs import TrainingInputs
from ppcomo.engine.progress import Progress
from ppcomo.engine.reporting import figures
from ppcomo.metric import RunningMetrics
from ppcomo.utils.errors import RunError

log = logging.getLogger(__name__)
SETTLE_EVERY_SECONDS = 2


class Diverged(RunError):
    def __init__(self, symptom: str) -> None:
        super().__init__(
            f"training diverged: {symptom}. The last checkpoint is untouched. "
            "Try a lower learning rate or a longer warm-up, in a new Global.output_dir."
        )


@dataclass
class _Window:
    """What has happened since the last log line."""

    steps: int = 0
    images: int = 0
    seconds: float = 0.0
    waited: float = 0.0


class Meter:
    """Keeps `progress.tally` and `progress.seconds`, and writes PaddleClas's `[Train]` lines.

    Logits stay on their device for a few steps, and are then fetched and counted together.
    """

    def __init__(self, backend: Backend, inputs: TrainingInputs, progress: Progress) -> None:
        self._backend, self._progress, self._loss = backend, progress, inputs.loss
        self._config, self._group, self._steps = inputs.config, inputs.group, len(inputs.train)
        self._pending: list[tuple[Any, np.ndarray, np.ndarray]] = []
        self._settled_at: float | None = None
        self._window = _Window()

    def progress_bar(self) -> tqdm:
        self._bar = tqdm(
            desc="Training",
            total=self._config.Global.epochs * self._steps,
            initial=self._steps_done(),
            unit="step",
            disable=None if self._group.is_main else True,
        )
        return self._bar

    def start(self) -> None:
        self._settled_at = perf_counter()

    def pause(self) -> None:
        """Stop the clock, and bring every process's tally to the first."""
        self._settle()
        self._settled_at = None
        tallies = self._group.all_gather(lambda: self._progress.tally)
        self._progress.tally = RunningMetrics.of(self._config.Metric.Train)
        for tally in tallies if self._group.is_main else ():
            self._progress.tally += tally

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Time the wait for a batch."""
        start = perf_counter()
        yield
        self._window.waited += perf_counter() - start

    def add(self, logits: Any, targets: np.ndarray, labels: np.ndarray, all_images: int) -> None:
        self._pending.append((logits, targets, labels))
        self._window.images += all_images

    def step_done(self, lr: float) -> None:
        self._bar.update()
        self._window.steps += 1
        if (self._progress.step - 1) % self._config.Global.print_batch_step == 0:
            self._settle()
            self._log_step(lr)
        elif self._settled_at and perf_counter() - self._settled_at > SETTLE_EVERY_SECONDS:
            self._settle()

    def _settle(self) -> None:
        progress = self._progress
        for logits, targets, labels in self._pending:
            logits = self._backend.to_numpy(logits)
            progress.tally.add(logits, labels, self._loss.total(logits, targets))
        self._pending.clear()
        if not math.isfinite(progress.tally.loss):
            raise Diverged(f"the loss is NaN by step {progress.step} of epoch {progress.epoch + 1}")
        if self._settled_at:
            seconds = perf_counter() - self._settled_at
            progress.seconds += seconds
            self._window.seconds += seconds
            self._settled_at += seconds

    def _steps_done(self) -> int:
        return self._progress.epoch * self._steps + self._progress.step

    def log_epoch(self) -> None:
        log.info("%s[Avg]%s", self._heading(), self._scores())

    def _log_step(self, lr: float) -> None:
        assert self._config.Optimizer is not None
        window, self._window = self._window, _Window()
        step_seconds = window.seconds / window.steps
        steps_left = self._config.Global.epochs * self._steps - self._steps_done()
        log.info(
            "%s[Iter: %d/%d]lr(%s): %.8f, %s, batch_cost: %.5fs, reader_cost: %.5f, "
            "ips: %.5f samples/s, eta: %s",
            *(self._heading(), self._progress.step - 1, self._steps),
            *(self._config.Optimizer.lr.name, lr, self._scores()),
            *(step_seconds, window.waited / window.steps, window.images / window.seconds),
            timedelta(seconds=int(steps_left * step_seconds)),
        )

    def _heading(self) -> str:
        return f"[Train][Epoch {self._progress.epoch + 1}/{self._config.Global.epochs}]"

    def _scores(self) -> str:
        tally = self._progress.tally
        return figures({**tally.accuracies(), self._loss.name: tally.loss, "loss": tally.loss})
