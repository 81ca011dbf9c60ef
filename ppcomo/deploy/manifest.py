"""`ppcomo.json`: what an exported folder says about itself, so that it needs no config."""

import hashlib
import json
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, ValidationError

from ppcomo.data.levels import Levels
from ppcomo.data.transform import TRANSFORMS, Transform
from ppcomo.utils.components import Listed
from ppcomo.utils.errors import UserError
from ppcomo.utils.files import read_text
from ppcomo.utils.settings import Count, Settings, validate

MANIFEST = "ppcomo.json"
VERSION = 2

Format = Literal["paddle", "onnx"]
Precision = Literal["fp32", "bf16", "int8"]
ModelFile = Literal["inference.json", "inference.pdmodel", "inference.pdiparams", "inference.onnx"]


class Contents(BaseModel, frozen=True, defer_build=True):
    """The part of a manifest that says which files belong to the export."""

    version: int
    files: dict[ModelFile, str]
    """Each file's SHA-256."""

    @classmethod
    def read(cls, path: Path) -> "Contents":
        text = read_text(path)
        try:
            version = json.loads(text)["version"]
            if not version > VERSION:
                return cls.model_validate_json(text)
        except (ValidationError, ValueError, LookupError, TypeError, RecursionError):
            raise UserError(f"{path} is damaged, or was not written by an export") from None
        raise UserError(f"{path} is in export format {version}; upgrade ppcomo to read it")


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

    @classmethod
    def read(cls, path: Path) -> "Manifest":
        Contents.read(path)
        manifest = validate(cls, json.loads(read_text(path)), str(path))
        if manifest.class_names and len(manifest.class_names) != manifest.class_num:
            raise UserError(f"{path}: class_names should hold {manifest.class_num} names")
        return manifest


def digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
