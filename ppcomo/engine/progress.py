"""How far a run has come, and what it is a run of: the content of a `.pdstates` file."""

from dataclasses import asdict, dataclass, field
from typing import Any

from ppcomo.config import Config
from ppcomo.engine.code import code_of
from ppcomo.engine.inputs import Fingerprints, TrainingInputs
from ppcomo.metric import RunningMetrics
from ppcomo.weights.checkpoint import Checkpoint

_EVAL_KEYS = "eval_loss", "eval_top1", "eval_top5"


@dataclass
class Progress:
    config: dict[str, Any]
    data: list[int]
    pictures: list[int]
    """These two are the `Fingerprints`."""
    inventory: dict[str, Any]
    code: dict[str, str]
    processes: int
    train_metrics: RunningMetrics
    """Of the epoch under way, as are `step` and `seconds`."""
    epoch: int = 0
    """The number of finished epochs."""
    step: int = 0
    seconds: float = 0.0
    metric: float | None = None
    """The top-1 accuracy of `best_model`."""
    best_loss: float = 0.0
    best_epoch: int = 0
    """The epoch after which `metric` last rose. Patience counts from there."""
    metric_is_stale: bool = False
    """The validation images have changed since."""
    history: list[dict[str, Any]] = field(default_factory=list)
    """The lines of metrics.jsonl."""

    @classmethod
    def of(cls, inputs: TrainingInputs, checkpoint: Checkpoint | None) -> "Progress":
        fields = dict(checkpoint.progress) if checkpoint else {}
        metrics = RunningMetrics.of(inputs.config.Metric.Train)
        if (stored := fields.pop("tally", None)) and inputs.group.is_main:
            metrics = RunningMetrics(**stored)
        fields |= {
            "config": inputs.config.to_tree(),
            **vars(Fingerprints.of(inputs.splits)),
            "inventory": vars(inputs.splits.inventory),
            "code": code_of(inputs.config),
            "processes": inputs.group.world_size,
        }
        progress = cls(**fields, train_metrics=metrics)
        if checkpoint and progress.metric is not None:
            if "best_epoch" not in fields:  # Format 1.
                scores = [line["eval_top1"] or 0 for line in progress.history]
                progress.best_epoch = scores.index(max(scores)) + 1
            if not inputs.splits.val:
                progress.metric = None
            elif progress.scores_other_images(checkpoint):
                progress.metric_is_stale = True
        return progress

    def to_dict(self) -> dict[str, Any]:
        return {"tally" if k == "train_metrics" else k: it for k, it in asdict(self).items()}

    def scores_other_images(self, checkpoint: Checkpoint) -> bool:
        then = Fingerprints.stored_in(checkpoint.progress)
        return not Fingerprints(self.data, self.pictures).agree(then, slice(1, None))

    def improves(self, metrics: RunningMetrics, epoch: int) -> bool:
        """Whether these scores beat `best_model`'s, and so replace them. The loss breaks a tie."""
        top1, loss = metrics.top1, metrics.loss
        if self.metric is None or top1 > self.metric:
            self.best_epoch = epoch
        elif top1 < self.metric or loss >= self.best_loss:
            return False
        self.metric, self.best_loss = top1, loss
        return True

    def close_epoch(self, lr: float, scores: RunningMetrics | None) -> None:
        self.epoch, trained = self.epoch + 1, self.train_metrics
        line = {
            "epoch": self.epoch,
            "lr": lr,
            "train_loss": trained.loss,
            "train_top1": trained.top1,
            **(scores.prefixed("eval_") if scores else dict.fromkeys(_EVAL_KEYS)),
            "images_per_second": trained.images / self.seconds,
        }
        self.history.append(line)
        self.step, self.seconds, self.train_metrics = 0, 0.0, trained.emptied()

    def finished(self, config: Config) -> str | None:
        """Why there is nothing left to train, if that is so."""
        if self.epoch >= config.Global.epochs:
            return f"all {self.epoch} of Global.epochs are done"
        waited = sum(line["eval_top1"] is not None for line in self.history[self.best_epoch :])
        patience = config.Global.early_stop_patience
        if patience and self.metric is not None and not self.metric_is_stale and waited >= patience:
            return f"top-1 has not risen in {patience} evaluations (Global.early_stop_patience)"
        return None
