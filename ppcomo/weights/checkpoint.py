"""A checkpoint: three files with PaddleClas's names, marked as belonging together."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ppcomo.utils.errors import UserError
from ppcomo.weights.formats import WeightsFile, read_pickle, write_pickle
from ppcomo.weights.layout import Arrays
from ppcomo.weights.record import Record

SUFFIXES = (".pdparams", ".pdopt", ".pdstates")


@dataclass(frozen=True)
class Checkpoint:
    weights: Arrays
    """The weights that are evaluated: the averaged ones, under EMA."""
    training_state: Arrays
    """The rest of what the backend needs to carry on."""
    progress: dict[str, Any]
    record: Record

    def write(self, prefix: Path) -> None:
        contents = (self.weights, self.training_state, self.progress)
        for suffix, content in zip(SUFFIXES, contents, strict=True):
            write_pickle(Path(f"{prefix}{suffix}"), content, self.record)

    @classmethod
    def read(cls, name: Path) -> "Checkpoint":
        prefix = name.with_suffix("") if name.suffix in SUFFIXES else name
        try:
            files = [read_pickle(Path(f"{prefix}{suffix}")) for suffix in SUFFIXES]
        except FileNotFoundError as error:
            raise UserError(f"the checkpoint {prefix} lacks the file {error.filename}") from None
        (weights, record), (training_state, _), (progress, _) = files
        if record.checkpoint is None:
            raise UserError(
                f"{prefix} is not a checkpoint of ppcomo's. To start from its weights, give it "
                "as Global.pretrained_model."
            )
        if any(other.checkpoint != record.checkpoint for _, other in files):
            raise UserError(f"the three files of {prefix} don't belong together")
        return cls(weights, training_state, progress, record)


def progress_beside(file: WeightsFile) -> dict[str, Any] | None:
    """The `.pdstates` of the checkpoint that these weights are part of, if it is at hand."""
    if file.record.checkpoint and (path := file.path.with_suffix(".pdstates")).is_file():
        progress, record = read_pickle(path)
        return progress if record.checkpoint == file.record.checkpoint else None
    return None
