"""`--import FILE`: the one way in which a user's own code is run."""

import ast
import hashlib
import importlib.util
import os
import sys
from pathlib import Path

from ppcomo.utils.errors import UserError
from ppcomo.utils.frameworks import load_torch_first

imported: list[Path] = []
"""For a child process to import too."""
sources: dict[Path, dict[str, tuple[str, str]]] = {}
"""For each of those, its module and the ones beside it that it uses: file name and digest."""


def import_file(path: Path) -> None:
    spec = importlib.util.spec_from_file_location(f"ppcomo_user_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise UserError(f"--import {path}: no such Python file")
    if (path := path.resolve()) in imported:
        return
    load_torch_first()  # Before the file imports Paddle.
    sys.path.append(str(path.parent))
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    imported.append(path)
    files = {spec.name: path} | _modules_in(path.parent)
    sources[path] = {name: (file.name, digest(file)) for name, file in files.items()}


def _modules_in(folder: Path) -> dict[str, Path]:
    """The loaded modules that Python found through `folder`, apart from ppcomo's."""
    files = {}
    for name, module in list(sys.modules.items()):
        file, top = getattr(module, "__dict__", {}).get("__file__") or "", name.partition(".")[0]
        is_there = file.startswith((f"{folder / top}.py", f"{folder / top}{os.sep}"))
        if is_there and file.endswith(".py") and top != "ppcomo":
            files[name] = Path(file)
    return files


def digest(file: Path) -> str:
    """Of a file's code. Comments, docstrings and layout don't count."""
    for node in ast.walk(tree := ast.parse(file.read_bytes())):
        if isinstance(getattr(node, "body", None), list):
            node.body = [it for it in node.body if not _is_text(it)]  # type: ignore[attr-defined]
    return hashlib.sha256(ast.unparse(tree).encode()).hexdigest()[:16]


def _is_text(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
