"""`--import FILE`: the one way in which a user's own code is run."""

import importlib.util
import sys
from pathlib import Path

from ppcomo.errors import UserError
from ppcomo.process import thread_count

imported: list[Path] = []
"""For a child process to import too."""


def import_file(path: Path) -> None:
    spec = importlib.util.spec_from_file_location(f"ppcomo_user_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise UserError(f"--import {path}: no such Python file")
    if (path := path.resolve()) in imported:
        return
    thread_count()  # Before the file imports Paddle.
    sys.path.append(str(path.parent))
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    imported.append(path)
