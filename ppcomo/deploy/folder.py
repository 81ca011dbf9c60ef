"""An exported folder: the model's files, and a manifest that says how to use them.

A new export replaces the files that the earlier manifest lists, and leaves all others alone.
"""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from ppcomo.data.images import Levels
from ppcomo.data.transform import TRANSFORMS, Transform
from ppcomo.utils.errors import UserError
from ppcomo.utils.files import read_text, write_text
from ppcomo.utils.registry import Listed
from ppcomo.utils.settings import Count, Settings, validate
from ppcomo.utils.staging import StagedFolder

MANIFEST = "ppcomo.json"
VERSION = 2

Format = Literal["paddle", "onnx"]
Precision = Literal["fp32", "bf16", "int8"]
ModelFile = Literal["inference.json", "inference.pdmodel", "inference.pdiparams", "inference.onnx"]
_GRAPHS = {"onnx": ["inference.onnx"], "paddle": ["inference.json", "inference.pdmodel"]}
_WEIGHTS = {"onnx": [], "paddle": ["inference.pdiparams"]}


class Manifest(Settings):
    version: int = VERSION
    network: str
    format: Format
    precision: Precision
    image_shape: tuple[Literal[3], Count, Count]
    class_num: Count
    transforms: list[Annotated[Transform, Listed(TRANSFORMS)]]
    pixel_levels: Levels | None = None
    class_names: list[str] | None = None
    files: dict[ModelFile, str] = Field(default_factory=dict)
    """Each file's SHA-256."""

    def write(self, folder: Path) -> None:
        """Put it in `folder`, with the digests of the model's files there."""
        files = {path.name: _digest(path) for path in sorted(folder.glob("inference.*"))}
        text = self.model_copy(update={"files": files}).model_dump_json(indent=2)
        write_text(folder / MANIFEST, text + "\n")


@dataclass(frozen=True)
class Export:
    manifest: Manifest
    models: list[list[Path]]
    """For each graph, newest kind first: its file, then the weights' if they are apart."""

    @classmethod
    def open(cls, folder: Path) -> "Export":
        """Checks every file first, since a damaged one can make a runtime abort the process."""
        if not (place := ExportFolder(folder)).holds_export():
            problem = f"it has no {MANIFEST}" if folder.is_dir() else "there is no such folder"
            raise UserError(
                f"{folder} is not an export: {problem}. `ppcomo export_model` makes one."
            )
        names = _listed_files(path := place.current(MANIFEST))
        manifest = validate(Manifest, json.loads(read_text(path)), str(path))
        if manifest.class_names and len(manifest.class_names) != manifest.class_num:
            raise UserError(f"{path}: class_names should hold {manifest.class_num} names")
        graphs = [name for name in _GRAPHS[manifest.format] if name in names]
        weights = _WEIGHTS[manifest.format]
        if not graphs or names != {*graphs, *weights}:
            raise UserError(f"{path} doesn't list a {manifest.format} model's files")
        for name, sha256 in manifest.files.items():
            if not (file := place.current(name)).is_file():
                raise UserError(f"{file} is missing; copy the whole exported folder")
            if _digest(file) != sha256:
                raise UserError(f"{file} is damaged, cut short or from another export")
        return cls(manifest, [[*map(place.current, [graph, *weights])] for graph in graphs])


class ExportFolder(StagedFolder):
    def __init__(self, path: Path) -> None:
        super().__init__(path, lock=".export.lock", draft=".exporting", ready=".exported")

    def holds_export(self) -> bool:
        return self.current(MANIFEST).is_file()

    @contextmanager
    def publishing(self, model_format: Format) -> Iterator[Path]:
        """An empty folder, whose files replace the export in this one if the block ends well."""
        with self.locked("exporting to", "Global.save_inference_dir"):
            self.recover()
            names = {*_GRAPHS[model_format], *_WEIGHTS[model_format]}
            for name in sorted(names - _listed_files(self.path / MANIFEST)):
                if os.path.lexists(self.path / name):
                    raise UserError(
                        f"{self.path / name} is not from a ppcomo export, and would be lost. "
                        "Move it, or choose another Global.save_inference_dir."
                    )
            with self.staged() as draft:
                yield draft

    def _move_in(self) -> None:
        """What only the old manifest lists goes first, while that manifest is still in place."""
        for name in _listed_files(self.path / MANIFEST) - _listed_files(self.current(MANIFEST)):
            (self.path / name).unlink(missing_ok=True)
        super()._move_in()


def _listed_files(manifest: Path) -> set[str]:
    """Reads only this and the version: the rest may name a transform that isn't imported."""
    if not manifest.exists():
        return set()
    text = read_text(manifest)
    try:
        tree = json.loads(text)
        if not tree["version"] > VERSION:
            return set(TypeAdapter(dict[ModelFile, str]).validate_python(tree["files"]))
    except (ValueError, LookupError, TypeError, RecursionError):
        raise UserError(f"{manifest} is damaged, or was not written by an export") from None
    raise UserError(f"{manifest} is in export format {tree['version']}; upgrade ppcomo to read it")


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
