"""A run's folder. One process owns it, and its files change together or not at all."""

import logging
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from ppcomo.utils.errors import RunError, UserError
from ppcomo.utils.files import write_text
from ppcomo.utils.staging import StagedFolder
from ppcomo.weights.checkpoint import SUFFIXES, Checkpoint

log = logging.getLogger(__name__)
_OF_NO_RUN = {".lock", "train.log"}


class RunFolder(StagedFolder):
    """`keep_epochs` is how many of the numbered checkpoints stay; 0 keeps all."""

    def __init__(self, path: Path, keep_epochs: int) -> None:
        super().__init__(path, lock=".lock", draft=".saving", ready=".saved")
        self._keep_epochs = keep_epochs
        self._writer = ThreadPoolExecutor(1, "checkpoints")
        self._last_save: Future[None] | None = None

    @contextmanager
    def owned(self) -> Iterator[None]:
        is_new, is_ours = not os.path.lexists(self.path), False
        try:
            with self.locked("training in", "Global.output_dir"), self._writer:
                is_ours = True
                if (self.path / "config.yaml").exists() and not (self.path / "train.log").exists():
                    raise UserError(
                        f"{self.path} has a config.yaml that the run's own would replace; "
                        "choose another Global.output_dir"
                    )
                self.recover()
                yield
        finally:
            # A run that was refused before it began leaves no folder.
            if is_new and is_ours and {it.name for it in self.path.iterdir()} <= _OF_NO_RUN:
                shutil.rmtree(self.path, ignore_errors=True)

    def newest(self) -> Checkpoint | None:
        """`latest` or, if that was damaged from outside, the whole set that got furthest."""
        older = [self.path / "best_model", *reversed(self._epoch_prefixes())]
        if not any(_files(prefix) for prefix in [self.path / "latest", *older]):
            return None
        try:
            return Checkpoint.read(self.path / "latest")
        except UserError as error:
            damage = error
        whole = []
        for prefix in older:
            with suppress(UserError):
                whole.append(Checkpoint.read(prefix))
            if len(whole) == 2:
                break
        if not whole:
            raise UserError(
                f"{self.path} holds a run that can't be continued; choose another "
                f"Global.output_dir.\n{damage}"
            )
        log.warning("%s. Going back to the newest whole checkpoint.", damage)
        return max(whole, key=lambda checkpoint: checkpoint.progress["epoch"])

    def save(self, checkpoint: Checkpoint, names: Sequence[str], texts: Mapping[str, str]) -> None:
        """Start to write the checkpoint under each name, and the text files, in the background."""
        self.wait()
        self._last_save = self._writer.submit(self._write, checkpoint, names, texts)

    def wait(self, *, block: bool = True) -> None:
        """Raise the failure of the last save, if it failed."""
        if self._last_save and (block or self._last_save.done()):
            save, self._last_save = self._last_save, None
            save.result()

    def _write(
        self, checkpoint: Checkpoint, names: Sequence[str], texts: Mapping[str, str]
    ) -> None:
        try:
            with self.staged() as draft:
                for name in names:
                    checkpoint.write(draft / name)
                for name, text in texts.items():
                    write_text(draft / name, text)
        except OSError as error:
            raise RunError(
                f"cannot save in {self.path}: {error.strerror}. The last checkpoint is whole, "
                "and the same command carries on from it."
            ) from None

    def _move_in(self) -> None:
        super()._move_in()
        for prefix in self._epoch_prefixes()[: -self._keep_epochs] if self._keep_epochs else ():
            for file in _files(prefix):
                file.unlink()

    def _epoch_prefixes(self) -> list[Path]:
        numbers = {file.stem.removeprefix("epoch_") for file in self.path.glob("epoch_*.pd*")}
        epochs = sorted(int(number) for number in numbers if number.isdecimal())
        return [self.path / f"epoch_{epoch}" for epoch in epochs]


def _files(prefix: Path) -> list[Path]:
    return [file for suffix in SUFFIXES if (file := Path(f"{prefix}{suffix}")).exists()]
