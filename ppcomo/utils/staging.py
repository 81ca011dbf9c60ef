"""A folder that one process at a time writes to, and whose files change together or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from ppcomo.utils.errors import UserError


class StagedFolder:
    """New files are written to `draft/`, which is then renamed `ready/` and emptied into `path`.

    That rename is the moment at which they count. After a crash, readers look in `ready/` first,
    and the next writer discards `draft/` and finishes emptying `ready/`.
    """

    def __init__(self, path: Path, *, lock: str, draft: str, ready: str) -> None:
        self.path = path
        self._lock, self._draft, self._ready = path / lock, path / draft, path / ready

    def current(self, name: str) -> Path:
        """Where the newest version of a file is."""
        return waiting if (waiting := self._ready / name).exists() else self.path / name

    @contextmanager
    def locked(self, doing: str, setting: str) -> Iterator[None]:
        """Create the folder and keep other writers out. The arguments word the refusals."""
        lock = FileLock(self._lock, blocking=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise UserError(
                f"another process is {doing} {self.path}; wait for it, or choose another {setting}"
            ) from None
        except OSError as error:
            raise UserError(f"cannot use {setting} {self.path}: {error.strerror}") from None
        try:
            yield
        finally:
            lock.release()

    def recover(self) -> None:
        """Finish or discard what a crash left. Call it with the lock held, before `staged`."""
        shutil.rmtree(self._draft, ignore_errors=True)
        if self._ready.exists():
            self._move_in()

    @contextmanager
    def staged(self) -> Iterator[Path]:
        """An empty folder, whose files move into this one if the block ends well."""
        try:
            self._draft.mkdir()
            yield self._draft
            for path in self._draft.iterdir():
                with path.open("rb+") as file:
                    os.fsync(file.fileno())
            self._draft.rename(self._ready)
        finally:
            shutil.rmtree(self._draft, ignore_errors=True)
        self._move_in()

    def _move_in(self) -> None:
        """In the order of the names. A subclass adds the removal of what they make obsolete."""
        for file in sorted(self._ready.iterdir()):
            file.replace(self.path / file.name)
        self._ready.rmdir()
