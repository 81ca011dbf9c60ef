"""How far a run has come, and what it is a run of: the content of a `.pdstates` file."""

from dataclasses import asdict, dataclass, field
from typing import Any

from ppcomo.config import Config
from ppcomo.engine.inputs import TrainingInputs
from ppcomo.engine.metrics import Tally
from ppcomo.weights.checkpoint import Checkpoint


@dataclass
class Progress:
    config: dict[str, Any]
    data: list[int]
    """The fingerprints of the training and evaluation data."""
    processes: int
    tally: Tally
    """Of the epoch under way, as are `step` and `seconds`."""
    epoch: int = 0
    """The number of finished epochs."""
    step: int = 0
    seconds: float = 0.0
    metric: float | None = None
    """The top-1 accuracy of `best_model`."""
    history: list[dict[str, Any]] = field(default_factory=list)
    """The lines of metrics.jsonl."""

    @classmethod
    def of(cls, inputs: TrainingInputs, checkpoint: Checkpoint | None) -> "Progress":
        fields = dict(checkpoint.progress) if checkpoint else {}
        fields |= {
            "config": inputs.config.to_tree(),
            "data": inputs.fingerprints(),
            "processes": inputs.team.size,
            "tally": Tally.of(inputs.config.Metric.Train),
        }
        if checkpoint and inputs.team.leads:
            fields["tally"] = Tally(**checkpoint.progress["tally"])
        return cls(**fields)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def close_epoch(self, lr: float, scores: dict[str, Any], next_tally: Tally) -> None:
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
        scores = [line["eval_top1"] for line in self.history if line["eval_top1"] is not None]
        patience = config.Global.early_stop_patience
        if patience and scores and scores.index(max(scores)) + patience < len(scores):
            return f"top-1 has not risen in {patience} evaluations (Global.early_stop_patience)"
        return None
