"""A training run, from its config to its last checkpoint."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from threading import Event
from typing import Any

from ppcomo.backends import create_backend, init_process_group
from ppcomo.config import Config
from ppcomo.data.batches import Batch
from ppcomo.engine.evaluation import evaluate
from ppcomo.engine.inputs import Fingerprints, TrainingInputs, report_skipped
from ppcomo.engine.meter import Meter
from ppcomo.engine.progress import Progress
from ppcomo.engine.recorder import Recorder
from ppcomo.engine.reporting import log_evaluation
from ppcomo.engine.rescoring import final_test, score_again
from ppcomo.engine.resuming import inputs_to_train_on
from ppcomo.metric import RunningMetrics
from ppcomo.models.loading import load_file
from ppcomo.utils.errors import UserError
from ppcomo.utils.signals import Stopped, stop_requests
from ppcomo.weights.checkpoint import Checkpoint
from ppcomo.weights.formats import read_weights

log = logging.getLogger(__name__)
SAVE_EVERY_SECONDS = 600
"""Within a long epoch, so that a crash costs little."""
PRECISE_BN_BATCHES = 16


def train(
    config: Config, after_step: Callable[[int], None] = lambda images: None
) -> list[dict[str, Any]]:
    """Run the config's training, or what is left of it.

    Returns the lines of metrics.jsonl, the last with the scores on `test/` if that was kept apart.
    """
    if config.Optimizer is None:
        raise UserError("the config has no Optimizer section")
    group = init_process_group(config.Global.backend, config.Global.device)
    config = config.updated({"Global.output_dir": str(config.output_dir)})
    with ExitStack() as stack:
        recorder = Recorder(config, group, stack)
        checkpoint = group.broadcast(recorder.open)
        inputs = inputs_to_train_on(config, group, checkpoint)
        progress = Progress.of(inputs, checkpoint)
        if reason := progress.finished(inputs.config):
            log.info("This run has already finished: %s", reason)
            if _scores_other_images(inputs, checkpoint) and (
                tally := score_again(inputs, "latest")
            ):
                log.info("The scored images have changed, so its last epoch is scored again")
                scores = {"loss": tally.loss, **tally.accuracies()}
                progress.history[-1] |= {f"eval_{name}": it for name, it in scores.items()}
        else:
            trainer = Trainer(inputs, progress, checkpoint, recorder, after_step)
            checkpoint = None  # It is as large as the model, twice over.
            with stop_requests() as stop:
                trainer.run(stop)
        return [*progress.history[:-1], progress.history[-1] | final_test(inputs)]


def _scores_other_images(inputs: TrainingInputs, checkpoint: Checkpoint | None) -> bool:
    assert checkpoint
    stored = Fingerprints.stored_in(checkpoint.progress)
    return not Fingerprints.of(inputs.splits).agree(stored, slice(1, None))


class Trainer:
    def __init__(
        self,
        inputs: TrainingInputs,
        progress: Progress,
        checkpoint: Checkpoint | None,
        recorder: Recorder,
        after_step: Callable[[int], None],
    ) -> None:
        self.inputs, self.progress, self.recorder = inputs, progress, recorder
        self.config, self.group, self.after_step = inputs.config, inputs.group, after_step
        self.backend = create_backend(self.config)
        if not checkpoint and (pretrained := self.config.Global.pretrained_model):
            load_file(self.backend.model, read_weights(pretrained), fine_tuning=True)
            log.info("Starting from the weights in %s", pretrained)
        self.backend.start_training(self.group, inputs.loss)
        if checkpoint:
            self.backend.restore(checkpoint.weights, checkpoint.training_state)
        self.meter = Meter(self.backend, inputs, progress)
        self._saved_at = time.monotonic()

    def run(self, stop: Event) -> None:
        self._introduce()
        self.recorder.begin(self.inputs, self.progress)
        if self.progress.metric_is_stale:
            self._rescore_best_model()
        try:
            with self.meter.progress_bar():
                while not (reason := self.progress.finished(self.config)):
                    self._train_epoch(stop)
                    self._finish_epoch(stop)
        except (Stopped, UserError):
            # Both come between steps, and in every process, so the state is whole.
            if self.progress.step:
                self._save_within_epoch()
            raise
        finally:
            self.recorder.wait()
        log.info("Finished: %s. The run is in %s", reason, self.config.output_dir)

    def _rescore_best_model(self) -> None:
        progress, tally = self.progress, score_again(self.inputs, "best_model")
        progress.metric, progress.metric_is_stale = None, False
        if tally:
            progress.improves(tally.accuracies()["top1"], tally.loss, progress.epoch)
        log.info("The validation images have changed; on them best_model has %s", progress.metric)

    def _train_epoch(self, stop: Event) -> None:
        progress, batches = self.progress, self.inputs.train
        self.meter.start()
        mirror = bool(self.backend.mirror_head)
        with closing(batches.epoch(progress.epoch, progress.step, mirror=mirror)) as stream:
            while progress.step < len(batches):
                self._step(stream, stop)
        self.meter.pause()
        report_skipped(batches)

    def _step(self, stream: Iterator[Batch], stop: Event) -> None:
        progress, batch = self.progress, Batch.empty()

        def prepare() -> tuple[int, bool]:
            nonlocal batch
            self._stop_if(stop)
            self.recorder.wait(block=False)
            with self.meter.waiting():
                batch = next(stream)
            return len(batch), time.monotonic() - self._saved_at > SAVE_EVERY_SECONDS

        counts, save_due = zip(*self.group.all_gather(prepare), strict=True)
        lr = self._rate(progress.step)
        if all(counts):
            targets = self.inputs.loss.targets(batch.targets)
            place = (self.config.Global.seed, progress.epoch, progress.step, self.group.rank)
            # The frameworks average gradients over processes, whose shares may be unequal.
            scale = self.group.world_size / sum(counts)
            logits = self.backend.step(
                batch.images, targets, lr, hash(place) % 2**31, batch.mirrored, scale
            )
            self.meter.add(logits, targets, batch.labels, sum(counts))
        progress.step += 1
        self.meter.step_done(lr)
        self.after_step(sum(counts))
        if any(save_due):
            self._save_within_epoch()
            self.meter.start()

    def _rate(self, step: int) -> float:
        assert self.config.Optimizer is not None
        steps, epochs = len(self.inputs.train), self.config.Global.epochs
        return self.config.Optimizer.lr.rate(self.progress.epoch * steps + step, steps, epochs)

    def _finish_epoch(self, stop: Event) -> None:
        settings, progress = self.config.Global, self.progress
        epoch, names = progress.epoch + 1, ["latest"]
        self.meter.log_epoch()
        is_due, is_kept = (
            epoch % it == 0 for it in (settings.eval_interval, settings.save_interval)
        )
        is_due |= epoch == settings.epochs
        if settings.precise_bn and (is_due or is_kept):
            self.group.all_gather(self._refresh_statistics)
        scores: dict[str, Any] = dict.fromkeys(["loss", "top1", "top5"])
        if self.inputs.eval and is_due:
            self.backend.broadcast_statistics()
            tally = evaluate(
                self.backend.predict, self.inputs.eval, self.config, lambda *_: self._stop_if(stop)
            )
            log_evaluation(epoch, tally, self.config)
            scores = {"loss": tally.loss, **tally.accuracies()}
            # Test images never pick a checkpoint, so with only those the newest stands.
            if not self.inputs.splits.val or progress.improves(scores["top1"], tally.loss, epoch):
                names.append("best_model")
            best = scores["top1"] if "best_model" in names else progress.metric
            log.info("[Eval][Epoch %d][best metric: %s]", epoch, best)
        if is_kept:
            names.append(f"epoch_{epoch}")
        lr = self._rate(len(self.inputs.train) - 1)
        progress.close_epoch(lr, scores, RunningMetrics.of(self.config.Metric.Train))
        self._save(names)

    def _refresh_statistics(self) -> None:
        """Batch norm's running statistics are those of earlier weights."""
        batches = self.inputs.train
        with closing(batches.epoch(self.progress.epoch, sample=PRECISE_BN_BATCHES)) as stream:
            self.backend.refresh_statistics(batch.images for batch in stream if len(batch) > 1)
        batches.skipped.clear()  # The epoch has counted them.

    def _save_within_epoch(self) -> None:
        self.meter.pause()
        self._save(["latest"])

    def _save(self, names: list[str]) -> None:
        self.recorder.save(names, self.backend, self.progress)
        self._saved_at = time.monotonic()

    def _stop_if(self, stop: Event) -> None:
        if stop.is_set():
            raise Stopped(
                f"stopped in epoch {self.progress.epoch + 1} after {self.progress.step} of "
                f"{len(self.inputs.train)} steps, and saved. Run the same command to continue."
            )

    def _introduce(self) -> None:
        config, train, progress = self.config, self.inputs.train, self.progress
        precision = config.AMP.precision(training=True)
        log.info("Training %s in %s with %s", config.Arch.name, precision, self.backend.describe())
        log.info(
            "%s: %d images of %d classes, %d steps an epoch, total batch size %d%s",
            *(train.split.dataset.name, len(train.dataset), train.class_num, len(train)),
            *(
                train.step_size,
                f" over {self.group.world_size} processes" * (self.group.world_size > 1),
            ),
        )
        if self.inputs.eval and not self.inputs.splits.val:
            log.info("Test images never pick a checkpoint or stop a run, so best_model is the last")
        if progress.epoch or progress.step:
            log.info("Resuming in epoch %d at step %d", progress.epoch + 1, progress.step)
