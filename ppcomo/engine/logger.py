"""What training tells as it goes: PaddleClas's log lines, a progress bar and VisualDL's curves."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterator
from datetime import timedelta
from time import perf_counter, time
from typing import Any

import numpy as np
from tqdm import tqdm

from ppcomo.backends import Backend
from ppcomo.data.batches import Batch
from ppcomo.engine.inputs import TrainingInputs
from ppcomo.engine.progress import Progress
from ppcomo.metric import format_metrics
from ppcomo.utils.errors import RunError
from ppcomo.utils.frameworks import is_installed

log = logging.getLogger(__name__)
SYNC_EVERY_SECONDS = 2


class Diverged(RunError):
    def __init__(self, symptom: str) -> None:
        super().__init__(
            f"training diverged: {symptom}. The last checkpoint is untouched. "
            "Try a lower learning rate or a longer warm-up, in a new Global.output_dir."
        )


class TrainLogger:
    """It also keeps `progress.train_metrics` and `progress.seconds`.

    Logits stay on their device for a few steps, so that a GPU never waits for the host.
    """

    def __init__(self, backend: Backend, inputs: TrainingInputs, progress: Progress) -> None:
        self._backend, self._inputs, self._progress = backend, inputs, progress
        self._config, self._group, self._steps = inputs.config, inputs.group, len(inputs.train)
        self._pending: list[tuple[Any, np.ndarray, np.ndarray]] = []
        self._synced_at: float | None = None
        self._since_last_line: dict[str, float] = defaultdict(float)
        self._visualdl = self._config.Global.use_visualdl and self._group.is_main
        self._epochs_drawn = 0

    def introduce(self, setup: str) -> None:
        train, progress, processes = self._inputs.train, self._progress, self._group.world_size
        log.info("Training %s %s", self._config.Arch.name, setup)
        log.info(
            "%s: %d images of %d classes, %d steps an epoch, total batch size %d%s",
            *(train.split.dataset.name, len(train.dataset), train.class_num, len(train)),
            *(train.step_size, f" over {processes} processes" * (processes > 1)),
        )
        if self._inputs.eval and not self._inputs.splits.val:
            log.info("Test images never pick a checkpoint or stop a run, so best_model is the last")
        if progress.epoch or progress.step:
            log.info("Resuming in epoch %d at step %d", progress.epoch + 1, progress.step)
        if self._visualdl and not is_installed("visualdl"):
            log.info("VisualDL is not installed, so the curves are in metrics.jsonl alone")
            self._visualdl = False
        self.draw_curves()

    def progress_bar(self) -> tqdm:
        total, hidden = self._config.Global.epochs * self._steps, not self._group.is_main or None
        done = total - self._steps_left()
        self._bar = tqdm(desc="Training", total=total, initial=done, unit="step", disable=hidden)
        return self._bar

    def start(self) -> None:
        self._synced_at = perf_counter()

    def pause(self) -> None:
        """Stop the clock, and bring every process's metrics to the main one."""
        self._sync()
        self._synced_at, own = None, self._progress.train_metrics
        shares = self._group.all_gather(lambda: own)
        self._progress.train_metrics = sum(shares if self._group.is_main else (), own.emptied())

    def wait_for(self, stream: Iterator[Batch]) -> Batch:
        start, batch = perf_counter(), next(stream)
        self._since_last_line["waited"] += perf_counter() - start
        return batch

    def add(self, logits: Any, targets: np.ndarray, labels: np.ndarray, all_images: int) -> None:
        self._pending.append((logits, targets, labels))
        self._since_last_line["images"] += all_images

    def step_done(self, lr: float) -> None:
        self._bar.update()
        recent, step = self._since_last_line, self._progress.step - 1
        recent["steps"] += 1
        if step % self._config.Global.print_batch_step == 0:
            self._sync()
            step_seconds = recent["seconds"] / recent["steps"]
            log.info(
                "%s[Iter: %d/%d]lr(%s): %.8f, %s, batch_cost: %.5fs, reader_cost: %.5f, "
                "ips: %.5f samples/s, eta: %s",
                *(self._heading(), step, self._steps, self._config.optimizer().lr.name, lr),
                *(self._scores(), step_seconds, recent["waited"] / recent["steps"]),
                recent["images"] / recent["seconds"],
                timedelta(seconds=int(self._steps_left() * step_seconds)),
            )
            recent.clear()
        elif self._synced_at and perf_counter() - self._synced_at > SYNC_EVERY_SECONDS:
            self._sync()

    def epoch_done(self) -> None:
        log.info("%s[Avg]%s", self._heading(), self._scores())

    def draw_curves(self) -> None:
        """A point an epoch. The first call draws the whole history anew, so none comes twice."""
        if not self._visualdl:
            return
        # Not through LogWriter, whose thread dies on a full disk and leaves its caller waiting.
        from visualdl.component.base_component import scalar
        from visualdl.writer.record_writer import RecordWriter

        path, now = self._config.output_dir / "vdl/vdlrecords.ppcomo.log", round(time() * 1000)
        path.parent.mkdir(exist_ok=True)
        with path.open("ab" if self._epochs_drawn else "wb") as file:
            for line in self._progress.history[self._epochs_drawn :]:
                for name, value in line.items():
                    if name != "epoch" and value is not None:
                        # One group of tags, since VisualDL unfolds only the first.
                        point = scalar(f"epoch/{name}", value, line["epoch"], now)
                        RecordWriter(file).write(point.SerializeToString())
        self._epochs_drawn = len(self._progress.history)

    def _sync(self) -> None:
        progress = self._progress
        for logits, targets, labels in self._pending:
            logits = self._backend.to_numpy(logits)
            progress.train_metrics.add(logits, labels, self._inputs.loss.total(logits, targets))
        self._pending.clear()
        if not math.isfinite(progress.train_metrics.loss):
            raise Diverged(f"the loss is NaN by step {progress.step} of epoch {progress.epoch + 1}")
        if self._synced_at:
            seconds = perf_counter() - self._synced_at
            progress.seconds += seconds
            self._since_last_line["seconds"] += seconds
            self._synced_at += seconds

    def _steps_left(self) -> int:
        epochs_left = self._config.Global.epochs - self._progress.epoch
        return epochs_left * self._steps - self._progress.step

    def _heading(self) -> str:
        return f"[Train][Epoch {self._progress.epoch + 1}/{self._config.Global.epochs}]"

    def _scores(self) -> str:
        it = self._progress.train_metrics
        return format_metrics({**it.accuracies(), self._inputs.loss.name: it.loss, "loss": it.loss})
