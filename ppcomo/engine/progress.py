"""How far a run has come, and what it is a run of: the content of a `.pdstates` file."""

from dataclasses import asdict, dataclass, field
from typing import Any

from ppcomo.config import Config
from ppcomo.engine.code import code_of
from ppcomo.engine.inputs import Fingerprints, TrainingInputs
from ppcomo.metric import RunningMetrics
from ppcomo.weights.checkpoint import Checkpoint


@dataclass
class Progress:
    config: dict[str, Any]
    data: list[int]
    pictures: list[int]
    """These two are the `Fingerprints`."""
    inventory: dict[str, Any]
    code: dict[str, str]
    processes: int
    tally: RunningMetrics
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
        fingerprints = Fingerprints.of(inputs.splits)
        if fields.get("metric") is not None:
            scores = [line["eval_top1"] or 0 for line in fields["history"]]
            fields.setdefault("best_epoch", scores.index(max(scores)) + 1)  # For format 1.
            if not inputs.splits.val:
                fields["metric"] = None
            elif not fingerprints.agree(Fingerprints.stored_in(fields), slice(1, None)):
                fields["metric_is_stale"] = True
        fields |= {
            "config": inputs.config.to_tree(),
            **vars(fingerprints),
            "inventory": inputs.splits.inventory.to_dict(),
            "code": code_of(inputs.config),
            "processes": inputs.group.world_size,
            "tally": RunningMetrics.of(inputs.config.Metric.Train),
        }
        if checkpoint and inputs.group.is_main:
            fields["tally"] = RunningMetrics(**checkpoint.progress["tally"])
        return cls(**fields)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def improves(self, top1: float, loss: float, epoch: int) -> bool:
        """Whether these scores beat `best_model`'s, and so replace them. The loss breaks a tie."""
        if self.metric is None or top1 > self.metric:
            self.best_epoch = epoch
        elif top1 < self.metric or loss >= self.best_loss:
            return False
        self.metric, self.best_loss = top1, loss
        return True

    def close_epoch(self, lr: float, scores: dict[str, Any], next_tally: RunningMetrics) -> None:
        self.epoch += 1
        line = {
            "epoch": self.epoch,
            "lr": lr,
            "train_loss": self.tally.loss,
            "train_top1": self.tally.accuracies()["top1"],
            **{f"eval_{name}": value for name, value in scores.items()},
            "images_per_second": self.tally.images / self.seconds,
        }
        self.history.append(line)
        self.step, self.seconds, self.tally = 0, 0.0, next_tally

    def finished(self, config: Config) -> str | None:
        """Why there is nothing left to train, if that is so."""
        if self.epoch >= config.Global.epochs:
            return f"all {self.epoch} of Global.epochs are done"
        waited = sum(line["eval_top1"] is not None for line in self.history[self.best_epoch :])
        patience = config.Global.early_stop_patience
        if patience and self.metric is not None and not self.metric_is_stale and waited >= patience:
            return f"top-1 has not risen in {patience} evaluations (Global.early_stop_patience)"
        return None
