"""An exported folder. Its files change together or not at all, and other files are left alone.

A new export is written to `.exporting/`, which is then renamed `.exported/` and emptied into the
folder. That rename is the moment at which it counts: after a crash, readers look in `.exported/`
first, and the next export finishes emptying it.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from ppcomo.deploy.manifest import MANIFEST, Contents, Manifest, digest
from ppcomo.errors import UserError

_DRAFT, _READY = ".exporting", ".exported"
_FILES = {
    "onnx": [{"inference.onnx"}],
    "paddle": [{graph, "inference.pdiparams"} for graph in ("inference.json", "inference.pdmodel")],
}


@dataclass(frozen=True)
class Export:
    manifest: Manifest
    files: list[Path]
    """The graph, then the weights if they are apart."""

    @classmethod
    def open(cls, folder: Path) -> "Export":
        """Checks every file first, since a damaged one can make a runtime abort the process."""
        if not is_export(folder):
            problem = f"it has no {MANIFEST}" if folder.is_dir() else "there is no such folder"
            raise UserError(
                f"{folder} is not an export: {problem}. `ppcomo export_model` makes one."
            )
        manifest = Manifest.read(_current(folder, MANIFEST))
        if set(manifest.files) not in _FILES[manifest.format]:
            raise UserError(
                f"{folder / MANIFEST} doesn't list the files of a {manifest.format} model"
            )
        files = {_current(folder, name): sha256 for name, sha256 in manifest.files.items()}
        for path, sha256 in files.items():
            if not path.is_file():
                raise UserError(f"{path} is missing; copy the whole exported folder")
            if digest(path) != sha256:
                raise UserError(f"{path} is damaged, cut short or from another export")
        return cls(manifest, sorted(files, key=lambda path: path.suffix == ".pdiparams"))


def is_export(folder: Path) -> bool:
    return _current(folder, MANIFEST).is_file()


def _current(folder: Path, name: str) -> Path:
    return waiting if (waiting := folder / _READY / name).exists() else folder / name


@contextmanager
def publishing(folder: Path, model_format: str) -> Iterator[Path]:
    """An empty folder, whose files replace the export in `folder` if the block ends well."""
    lock, draft = FileLock(folder / ".export.lock", blocking=False), folder / _DRAFT
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise UserError(f"another process is exporting to {folder}; wait for it") from None
    except OSError as error:
        raise UserError(
            f"cannot use Global.save_inference_dir {folder}: {error.strerror}"
        ) from None
    try:
        _move_in(folder)
        _refuse_to_overwrite(folder, set().union(*_FILES[model_format]))
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        yield draft
        for path in draft.iterdir():
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        draft.rename(folder / _READY)
        _move_in(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        lock.release()


def _listed(folder: Path) -> set[str]:
    path = folder / MANIFEST
    return set(Contents.read(path).files) if path.exists() else set()


def _refuse_to_overwrite(folder: Path, names: set[str]) -> None:
    for name in sorted(names - _listed(folder)):
        if os.path.lexists(folder / name):
            raise UserError(
                f"{folder / name} is not from a ppcomo export, and would be lost. Move it, or "
                "choose another Global.save_inference_dir."
            )


def _move_in(folder: Path) -> None:
    """The manifest goes last, so until then the old one still names the files to remove."""
    ready = folder / _READY
    if (ready / MANIFEST).exists():
        names = _listed(ready)
        for name in names:
            if (ready / name).exists():
                (ready / name).replace(folder / name)
        for name in _listed(folder) - names:
            (folder / name).unlink(missing_ok=True)
        (ready / MANIFEST).replace(folder / MANIFEST)
    if ready.exists():
        ready.rmdir()
