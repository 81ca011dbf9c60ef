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
from ppcomo.utils.errors import UserError

_DRAFT, _READY = ".exporting", ".exported"
_GRAPHS = {"onnx": ["inference.onnx"], "paddle": ["inference.json", "inference.pdmodel"]}
_WEIGHTS = {"onnx": [], "paddle": ["inference.pdiparams"]}


@dataclass(frozen=True)
class Export:
    manifest: Manifest
    models: list[list[Path]]
    """For each graph, newest kind first: its file, then the weights' if they are apart."""

    @classmethod
    def open(cls, folder: Path) -> "Export":
        """Checks every file first, since a damaged one can make a runtime abort the process."""
        if not is_export(folder):
            problem = f"it has no {MANIFEST}" if folder.is_dir() else "there is no such folder"
            raise UserError(
                f"{folder} is not an export: {problem}. `ppcomo export_model` makes one."
            )
        manifest = Manifest.read(_current(folder, MANIFEST))
        graphs = [name for name in _GRAPHS[manifest.format] if name in manifest.files]
        weights = _WEIGHTS[manifest.format]
        if not graphs or set(manifest.files) != {*graphs, *weights}:
            raise UserError(f"{folder / MANIFEST} doesn't list a {manifest.format} model's files")
        for name, sha256 in manifest.files.items():
            if not (path := _current(folder, name)).is_file():
                raise UserError(f"{path} is missing; copy the whole exported folder")
            if digest(path) != sha256:
                raise UserError(f"{path} is damaged, cut short or from another export")
        models = [[_current(folder, name) for name in (graph, *weights)] for graph in graphs]
        return cls(manifest, models)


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
        _refuse_to_overwrite(folder, {*_GRAPHS[model_format], *_WEIGHTS[model_format]})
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
