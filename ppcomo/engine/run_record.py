"""`run.json`: what a report needs to know of a run, beside its config and its metrics."""

import re
from pathlib import Path

from pydantic import BaseModel, ValidationError

from ppcomo.utils.errors import UserError
from ppcomo.utils.files import write_text


class RunRecord(BaseModel, defer_build=True):
    setups: list[str]
    """Of each start, as in `in float32 with Paddle 3.3.1 on the cpu`."""
    training_images: int | None
    finished: bool

    @classmethod
    def read(cls, folder: Path) -> "RunRecord":
        if not (path := folder / "run.json").exists():
            return cls._migrated(folder / "train.log")
        try:
            return cls.model_validate_json(path.read_bytes())
        except ValidationError:
            raise UserError(f"{path} is damaged; without it, train.log is read instead") from None

    @classmethod
    def begin(cls, folder: Path, setup: str, images: int) -> None:
        setups = [*cls.read(folder).setups, setup]
        cls(setups=setups, training_images=images, finished=False)._write(folder)

    @classmethod
    def finish(cls, folder: Path) -> None:
        if not (record := cls.read(folder)).finished:
            record.model_copy(update={"finished": True})._write(folder)

    def _write(self, folder: Path) -> None:
        write_text(folder / "run.json", self.model_dump_json() + "\n")

    @classmethod
    def _migrated(cls, log: Path) -> "RunRecord":
        """Version 0.2.0 told these things only to its log, in these words."""
        text = log.read_text("utf-8", "replace") if log.exists() else ""
        counts = re.findall(r": (\d+) images of \d+ classes", text)
        return cls(
            setups=re.findall(r"INFO: Training \S+ (.*with .+)", text),
            training_images=int(counts[-1]) if counts else None,
            finished="INFO: Finished" in text.rpartition("INFO: Training ")[2],
        )
