"""A run's folder. One process owns it, and its files change together or not at all."""

import logging
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ppcomo.utils.errors import RunError, UserError
from ppcomo.utils.files import write_text
from ppcomo.weights.checkpoint import SUFFIXES, Checkpoint

log = logging.getLogger(__name__)


class RunFolder:
    """A save is written to `.saving/`, which is then renamed `.saved/` and emptied into the run.

    That rename is the moment at which the save counts. After a crash the next owner discards
    `.saving/` and finishes emptying `.saved/`.
    """

    def __init__(self, path: Path, keep_epochs: int) -> None:
        self.path = path
        self._keep_epochs = keep_epochs
        self._saving, self._saved = path / ".saving", path / ".saved"
        self._writer = ThreadPoolExecutor(1, "checkpoints")
        self._last_save: Future[None] | None = None

    @contextmanager
    def owned(self) -> Iterator[None]:
        lock = FileLock(self.path / ".lock", blocking=False)
        is_new = not os.path.lexists(self.path)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise UserError(
                f"another process is training in {self.path}; wait for it, or choose another "
                "Global.output_dir"
            ) from None
        except OSError as error:
            raise UserError(f"cannot use Global.output_dir {self.path}: {error.strerror}") from None
        try:
            if (self.path / "config.yaml").exists() and not (self.path / "train.log").exists():
                raise UserError(
                    f"{self.path} has a config.yaml that the run's own would replace; "
                    "choose another Global.output_dir"
                )
            shutil.rmtree(self._saving, ignore_errors=True)
            self._publish()
            yield
        finally:
            self._writer.shutdown()
            lock.release()
            if is_new and {file.name for file in self.path.iterdir()} <= {".lock", "train.log"}:
                shutil.rmtree(
                    self.path, ignore_errors=True
                )  # The run was refused, and never began.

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
            self._saving.mkdir()
            for name in names:
                checkpoint.write(self._saving / name)
            for name, text in texts.items():
                write_text(self._saving / name, text)
            self._saving.rename(self._saved)
        except OSError as error:
            shutil.rmtree(self._saving, ignore_errors=True)
            raise RunError(
                f"cannot save in {self.path}: {error.strerror}. The last checkpoint is whole, "
                "and the same command carries on from it."
            ) from None
        self._publish()

    def _publish(self) -> None:
        if self._saved.exists():
            for file in sorted(self._saved.iterdir()):
                file.replace(self.path / file.name)
            self._saved.rmdir()
            for prefix in self._epoch_prefixes()[: -self._keep_epochs] if self._keep_epochs else ():
                for file in _files(prefix):
                    file.unlink()

    def _epoch_prefixes(self) -> list[Path]:
        numbers = {file.stem.removeprefix("epoch_") for file in self.path.glob("epoch_*.pd*")}
        epochs = sorted(int(number) for number in numbers if number.isdecimal())
        return [self.path / f"epoch_{epoch}" for epoch in epochs]


def _files(prefix: Path) -> list[Path]:
    return [file for suffix in SUFFIXES if (file := Path(f"{prefix}{suffix}")).exists()]
