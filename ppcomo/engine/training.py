"""A training run, from its config to its last checkpoint."""

import json
import logging
import time
import uuid
from contextlib import closing
from threading import Event
from typing import Any

import yaml
from tqdm import tqdm

from ppcomo.backends import create_backend
from ppcomo.config import Config
from ppcomo.data.batches import Batch
from ppcomo.engine.evaluation import evaluate
from ppcomo.engine.inputs import TrainingInputs, report_skipped
from ppcomo.engine.meter import Diverged, Meter
from ppcomo.engine.metrics import Tally
from ppcomo.engine.progress import Progress
from ppcomo.engine.reporting import Curves, log_evaluation
from ppcomo.engine.resuming import check_same_run, checkpoint_to_resume
from ppcomo.engine.run_folder import RunFolder
from ppcomo.engine.stopping import Stopped, stop_requests
from ppcomo.errors import UserError
from ppcomo.files import write_text
from ppcomo.logs import logging_to
from ppcomo.models import network_of
from ppcomo.weights.checkpoint import Checkpoint
from ppcomo.weights.formats import read_weights
from ppcomo.weights.loading import first_not_finite, load_file
from ppcomo.weights.record import Record

log = logging.getLogger(__name__)
SAVE_EVERY_SECONDS = 600
"""Within a long epoch, so that a crash costs little."""


def train(config: Config) -> list[dict[str, Any]]:
    """Run the config's training, or what is left of it. Returns the lines of metrics.jsonl."""
    if config.Optimizer is None:
        raise UserError("the config has no Optimizer section")
    inputs = TrainingInputs.of(config.updated({"Global.output_dir": str(config.output_dir)}))
    config = inputs.config
    folder = RunFolder(config.output_dir, config.Global.keep_checkpoints)
    with folder.owned():
        checkpoint = checkpoint_to_resume(config, folder)
        with logging_to(folder.path / "train.log"):
            if checkpoint:
                check_same_run(checkpoint, config, inputs.fingerprints(), inputs.class_names)
            if checkpoint and checkpoint.progress["epoch"] >= config.Global.epochs:
                log.info("This run has already finished; raise Global.epochs to train on")
                return checkpoint.progress["history"]
            trainer = Trainer(inputs, folder, checkpoint)
            del checkpoint  # It is as large as the model, twice over.
            with stop_requests() as stop:
                return trainer.run(stop)


class Trainer:
    def __init__(
        self, inputs: TrainingInputs, folder: RunFolder, checkpoint: Checkpoint | None
    ) -> None:
        self.inputs, self.folder = inputs, folder
        self.config = config = inputs.config
        self.backend = create_backend(config)
        if not checkpoint and (pretrained := config.Global.pretrained_model):
            load_file(self.backend.model, read_weights(pretrained), allow_new_head=True)
            log.info("Starting from the weights in %s", pretrained)
        self.backend.start_training()
        self.progress = Progress(
            config.to_tree(), inputs.fingerprints(), Tally.of(config.Metric.Train)
        )
        if checkpoint:
            self.backend.restore(checkpoint.weights, checkpoint.training_state)
            now = {"config": self.progress.config, "data": self.progress.data}
            self.progress = Progress.from_dict(checkpoint.progress | now)
        self.meter = Meter(self.backend, config, self.progress, len(inputs.train))
        self._saved_at = time.monotonic()

    def run(self, stop: Event) -> list[dict[str, Any]]:
        settings, progress, path = self.config.Global, self.progress, self.folder.path
        write_text(path / "config.yaml", _as_yaml(progress.config))
        self._introduce()
        curves = Curves(path / "vdl", progress.history, wanted=settings.use_visualdl)
        try:
            with closing(curves), self.meter.progress_bar() as bar:
                while progress.epoch < settings.epochs:
                    self._train_epoch(stop, bar)
                    curves.add(self._finish_epoch(stop))
        except (Stopped, UserError):
            # Both come between steps, so the state is whole.
            if progress.step:
                self.meter.settle()
                self._save(["latest"])
            raise
        finally:
            self.folder.wait()
        log.info("Finished. The run is in %s", path)
        return progress.history

    def _train_epoch(self, stop: Event, bar: tqdm) -> None:
        progress, batches = self.progress, self.inputs.train
        self.meter.start()
        with closing(batches.epoch(progress.epoch, progress.step)) as stream:
            for batch in stream:
                self._stop_if(stop)
                self._step(batch)
                bar.update()
                self.folder.wait(block=False)
                if time.monotonic() - self._saved_at > SAVE_EVERY_SECONDS:
                    self.meter.settle()
                    self._save(["latest"])
        self.meter.settle()
        report_skipped(batches)

    def _step(self, batch: Batch) -> None:
        progress, [loss] = self.progress, self.config.Loss.Train
        self.meter.batch_arrived()
        lr = self._rate(progress.step)
        if len(batch):
            targets = loss.targets(batch.targets)
            seed = hash((self.config.Global.seed, progress.epoch, progress.step)) % 2**31
            self.meter.add(
                self.backend.step(batch.images, targets, lr, seed), targets, batch.labels
            )
        progress.step += 1
        self.meter.step_done(lr)

    def _rate(self, step: int) -> float:
        assert self.config.Optimizer is not None
        steps, epochs = len(self.inputs.train), self.config.Global.epochs
        return self.config.Optimizer.lr.rate(self.progress.epoch * steps + step, steps, epochs)

    def _finish_epoch(self, stop: Event) -> dict[str, Any]:
        settings, progress = self.config.Global, self.progress
        epoch, names = progress.epoch + 1, ["latest"]
        self.meter.log_epoch()
        scores: dict[str, Any] = dict.fromkeys(["loss", "top1", "top5"])
        if self.inputs.eval and (epoch % settings.eval_interval == 0 or epoch == settings.epochs):
            tally = evaluate(
                self.backend.predict, self.inputs.eval, self.config, lambda *_: self._stop_if(stop)
            )
            log_evaluation(epoch, tally)
            scores = {"loss": tally.loss, **tally.accuracies()}
            if progress.metric is None or scores["top1"] > progress.metric:
                progress.metric = scores["top1"]
                names.append("best_model")
            log.info("[Eval][Epoch %d][best metric: %s]", epoch, progress.metric)
        if epoch % settings.save_interval == 0:
            names.append(f"epoch_{epoch}")
        line = {
            "epoch": epoch,
            "lr": self._rate(len(self.inputs.train) - 1),
            "train_loss": progress.tally.loss,
            "train_top1": progress.tally.accuracies()["top1"],
            **{f"eval_{name}": value for name, value in scores.items()},
            "images_per_second": progress.tally.images / progress.seconds,
        }
        progress.history.append(line)
        progress.epoch, progress.step, progress.seconds = epoch, 0, 0.0
        progress.tally = Tally.of(self.config.Metric.Train)
        self._save(names)
        return line

    def _save(self, names: list[str]) -> None:
        weights, state = self.backend.snapshot()
        if key := first_not_finite(weights):
            raise Diverged(f"{key} turned NaN or infinite")
        record = Record(
            network=network_of(self.backend.model),
            class_names=self.inputs.class_names,
            class_num=self.config.Arch.class_num,
            checkpoint=uuid.uuid4().hex,
        )
        metrics = "".join(json.dumps(line) + "\n" for line in self.progress.history)
        checkpoint = Checkpoint(weights, state, self.progress.to_dict(), record)
        self.folder.save(checkpoint, names, {"metrics.jsonl": metrics})
        self._saved_at = time.monotonic()

    def _stop_if(self, stop: Event) -> None:
        if stop.is_set():
            raise Stopped(
                f"stopped in epoch {self.progress.epoch + 1} after {self.progress.step} of "
                f"{len(self.inputs.train)} steps, and saved. Run the same command to continue."
            )

    def _introduce(self) -> None:
        config, train, progress = self.config, self.inputs.train, self.progress
        log.info("Training %s with %s", config.Arch.name, self.backend.describe())
        log.info(
            "%s: %d images of %d classes, a total batch size of %d, %d steps an epoch",
            *(train.split.dataset.name, len(train.dataset), train.class_num),
            *(train.step_size, len(train)),
        )
        if progress.epoch or progress.step:
            log.info("Resuming in epoch %d at step %d", progress.epoch + 1, progress.step)


def _as_yaml(tree: dict[str, Any]) -> str:
    return yaml.safe_dump(tree, sort_keys=False, allow_unicode=True, default_flow_style=False)
