"""The training loop, from a config to its last checkpoint. Read it from the top."""

import json
import logging
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from threading import Event
from typing import Any

import yaml

from ppcomo.backends import create_backend, init_process_group
from ppcomo.config import Config
from ppcomo.data.batches import Batch
from ppcomo.engine.code import network_code
from ppcomo.engine.evaluation import evaluate, final_test, log_evaluation, score_checkpoint
from ppcomo.engine.inputs import TrainingInputs, report_skipped
from ppcomo.engine.logger import Diverged, TrainLogger
from ppcomo.engine.progress import Progress
from ppcomo.engine.resuming import checkpoint_to_resume, inputs_to_train_on
from ppcomo.engine.run_folder import RunFolder
from ppcomo.engine.run_record import RunRecord
from ppcomo.models.loading import first_not_finite, load_file
from ppcomo.utils.errors import UserError
from ppcomo.utils.files import write_text
from ppcomo.utils.logs import logging_to
from ppcomo.utils.signals import Stopped, stop_requests
from ppcomo.weights.checkpoint import Checkpoint
from ppcomo.weights.formats import read_weights
from ppcomo.weights.record import Record, network_of

log = logging.getLogger(__name__)
SAVE_EVERY_SECONDS = 600
"""Within a long epoch, so that a crash costs little."""
PRECISE_BN_BATCHES = 16


def train(
    config: Config, after_step: Callable[[int], None] = lambda images: None
) -> list[dict[str, Any]]:
    """Run the config's training, or what is left of it. The main process alone writes.

    Returns the lines of metrics.jsonl, the last with the scores on `test/` if that was kept apart.
    """
    config.optimizer()
    group = init_process_group(config.Global.backend, config.Global.device)
    config = config.updated({"Global.output_dir": str(config.output_dir)})
    folder = RunFolder(config.output_dir, config.Global.keep_checkpoints)

    def open_folder() -> Checkpoint | None:
        stack.enter_context(folder.owned())
        checkpoint = checkpoint_to_resume(config, folder)
        stack.enter_context(logging_to(folder.path / "train.log"))
        return checkpoint

    with ExitStack() as stack:
        checkpoint = group.broadcast(open_folder)
        inputs = inputs_to_train_on(config, group, checkpoint)
        progress = Progress.of(inputs, checkpoint)
        if checkpoint and (reason := progress.finished(inputs.config)):
            log.info("This run has already finished: %s", reason)
            changed = progress.scores_other_images(checkpoint)
            if changed and (metrics := score_checkpoint(inputs, "latest")):
                log.info("The scored images have changed, so its last epoch is scored again")
                progress.history[-1] |= metrics.prefixed("eval_")
        else:
            trainer = Trainer(inputs, progress, checkpoint, folder, after_step)
            checkpoint = None  # It is as large as the model, twice over.
            with stop_requests() as stop:
                trainer.run(stop)
        group.broadcast(lambda: RunRecord.finish(folder.path))
        return [*progress.history[:-1], progress.history[-1] | final_test(inputs)]


class Trainer:
    def __init__(
        self,
        inputs: TrainingInputs,
        progress: Progress,
        checkpoint: Checkpoint | None,
        folder: RunFolder,
        after_step: Callable[[int], None],
    ) -> None:
        self.inputs, self.progress, self.folder = inputs, progress, folder
        self.config, self.group, self.after_step = inputs.config, inputs.group, after_step
        self.backend = create_backend(self.config)
        if not checkpoint and (pretrained := self.config.Global.pretrained_model):
            load_file(self.backend.model, read_weights(pretrained), fine_tuning=True)
            log.info("Starting from the weights in %s", pretrained)
        self.backend.start_training(self.group, inputs.loss)
        if checkpoint:
            self.backend.restore(checkpoint.weights, checkpoint.training_state)
        self.logger = TrainLogger(self.backend, inputs, progress)
        self._code, self._saved_at = network_code(self.config), time.monotonic()

    def run(self, stop: Event) -> None:
        self._begin()
        try:
            with self.logger.progress_bar():
                while not (reason := self.progress.finished(self.config)):
                    self._train_epoch(stop)
                    self._finish_epoch(stop)
        except (Stopped, UserError):
            # Both come between steps, and in every process, so the state is whole.
            if self.progress.step:
                self.logger.pause()
                self._save(["latest"])
            raise
        finally:
            self.folder.wait()
        log.info("Finished: %s. The run is in %s", reason, self.config.output_dir)

    def _begin(self) -> None:
        config, progress = self.config, self.progress
        setup = f"in {config.AMP.precision(training=True)} with {self.backend.describe()}"
        if self.group.is_main:
            RunRecord.begin(self.folder.path, setup, len(self.inputs.train.dataset))
            text = yaml.safe_dump(progress.config, sort_keys=False, allow_unicode=True)
            write_text(self.folder.path / "config.yaml", text)
        self.logger.introduce(setup)
        if progress.metric_is_stale:
            progress.metric, progress.metric_is_stale = None, False
            if metrics := score_checkpoint(self.inputs, "best_model"):
                progress.improves(metrics, progress.epoch)
            log.info(
                "The validation images have changed; on them best_model has %s", progress.metric
            )

    def _train_epoch(self, stop: Event) -> None:
        progress, batches = self.progress, self.inputs.train
        self.logger.start()
        mirror = bool(self.backend.mirror_head)
        with closing(batches.epoch(progress.epoch, progress.step, mirror=mirror)) as stream:
            while progress.step < len(batches):
                self._step(stream, stop)
        self.logger.pause()
        report_skipped(batches)

    def _step(self, stream: Iterator[Batch], stop: Event) -> None:
        progress, batch = self.progress, Batch.empty()

        def prepare() -> tuple[int, bool]:
            nonlocal batch
            self._stop_if(stop)
            self.folder.wait(block=False)
            batch = self.logger.wait_for(stream)
            return len(batch), time.monotonic() - self._saved_at > SAVE_EVERY_SECONDS

        # The processes agree before each step, so a stop or a bad image in one is raised in all.
        counts, save_due = zip(*self.group.all_gather(prepare), strict=True)
        lr = self._learning_rate(progress.step)
        if all(counts):
            targets = self.inputs.loss.targets(batch.targets)
            place = (self.config.Global.seed, progress.epoch, progress.step, self.group.rank)
            # The frameworks average gradients over processes, whose shares may be unequal.
            seed, scale = hash(place) % 2**31, self.group.world_size / sum(counts)
            logits = self.backend.step(batch.images, targets, lr, seed, batch.mirrored, scale)
            self.logger.add(logits, targets, batch.labels, sum(counts))
        progress.step += 1
        self.logger.step_done(lr)
        self.after_step(sum(counts))
        if any(save_due):
            self.logger.pause()
            self._save(["latest"])
            self.logger.start()

    def _learning_rate(self, step: int) -> float:
        steps, epochs = len(self.inputs.train), self.config.Global.epochs
        return self.config.optimizer().lr.rate(self.progress.epoch * steps + step, steps, epochs)

    def _finish_epoch(self, stop: Event) -> None:
        settings, progress, inputs = self.config.Global, self.progress, self.inputs
        epoch, names, metrics = progress.epoch + 1, ["latest"], None
        self.logger.epoch_done()
        eval_is_due = epoch % settings.eval_interval == 0 or epoch == settings.epochs
        save_is_due = epoch % settings.save_interval == 0
        if settings.precise_bn and (eval_is_due or save_is_due):
            self.group.all_gather(self._precise_bn)
        if inputs.eval and eval_is_due:
            self.backend.broadcast_statistics()
            predict = self.backend.predict
            metrics = evaluate(predict, inputs.eval, self.config, lambda *_: self._stop_if(stop))
            log_evaluation(epoch, metrics, self.config)
            # Test images never pick a checkpoint, so with only those the newest stands.
            if not inputs.splits.val or progress.improves(metrics, epoch):
                names.append("best_model")
            best = metrics.top1 if "best_model" in names else progress.metric
            log.info("[Eval][Epoch %d][best metric: %s]", epoch, best)
        if save_is_due:
            names.append(f"epoch_{epoch}")
        progress.close_epoch(self._learning_rate(len(inputs.train) - 1), metrics)
        self._save(names)

    def _precise_bn(self) -> None:
        """Batch norm's running statistics are those of earlier weights."""
        batches = self.inputs.train
        with closing(batches.epoch(self.progress.epoch, sample=PRECISE_BN_BATCHES)) as stream:
            self.backend.refresh_statistics(batch.images for batch in stream if len(batch) > 1)
        batches.skipped.clear()  # The epoch has counted them.

    def _save(self, names: list[str]) -> None:
        if self.group.is_main:
            weights, state = self.backend.snapshot()
            if key := first_not_finite(weights):
                raise Diverged(f"{key} turned NaN or infinite")
            record = Record(
                network=network_of(self.backend.model),
                class_names=self.inputs.train.dataset.class_names,
                class_num=self.config.Arch.class_num,
                preprocessing=self.config.preprocessing(),
                code=self._code,
                trained_on=self.progress.pictures[0],
                checkpoint=uuid.uuid4().hex,
            )
            # The curves go first: a resumed run redraws them, but a finished one does nothing.
            self.logger.draw_curves()
            lines = "".join(json.dumps(line) + "\n" for line in self.progress.history)
            checkpoint = Checkpoint(weights, state, self.progress.to_dict(), record)
            self.folder.save(checkpoint, names, {"metrics.jsonl": lines})
        self._saved_at = time.monotonic()

    def _stop_if(self, stop: Event) -> None:
        if stop.is_set():
            raise Stopped(
                f"stopped in epoch {self.progress.epoch + 1} after {self.progress.step} of "
                f"{len(self.inputs.train)} steps, and saved. Run the same command to continue."
            )
