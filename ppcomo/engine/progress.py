"""How far a run has come, and what it is a run of: the content of a `.pdstates` file."""

from dataclasses import asdict, dataclass, field
from typing import Any

from ppcomo.engine.metrics import Tally


@dataclass
class Progress:
    config: dict[str, Any]
    data: list[int]
    """The fingerprints of the training and evaluation data."""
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

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "Progress":
        return cls(**{**saved, "tally": Tally(**saved["tally"])})
