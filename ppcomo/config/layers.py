"""A config's layers: the files named by `_base_`, the file itself, then `-o` overrides."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ppcomo.config.yaml_text import MAX_DEPTH, parse_yaml, read_yaml
from ppcomo.utils.errors import UserError, suggest
from ppcomo.utils.settings import INHERITED

Tree = dict[str, Any]

MAX_FILES = 32
_PATH_KEYS = ("_dir", "_root", "_path", "_file", "_imgs", "pretrained_model", "checkpoints")
_TEXT_KEYS = ("delimiter", "_column", "_name", ".title", ".layer")
_DEFAULTS = ("", "None", "null")
_ONE_SIGN = re.compile(r"[^\w\[{~]|\\t")
"""Text under any key, so that a user's own component can have a separator too."""


def shipped_folder() -> Path:
    """`configs/`: inside the package once installed, beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"


def find_config(name: str, folder: Path) -> Path:
    """The file `name` in `folder`, else the shipped config of that name, else that run's."""
    if (path := folder / Path(name).expanduser()).exists() and not path.is_dir():
        return path
    root = shipped_folder()
    files = sorted(root.rglob("*.yaml"), key=lambda file: -len(file.parts))
    shipped = {file.stem: file for file in files}
    by_path = {file.relative_to(root).with_suffix("").as_posix(): file for file in files}
    wanted = Path(name).as_posix().removeprefix("configs/").removesuffix(".yaml")
    if found := by_path.get(wanted) or shipped.get(wanted):
        return found
    if (path / "config.yaml").is_file():
        return path / "config.yaml"
    hint = suggest(wanted, shipped)
    hint = f" {hint}" if hint.endswith("?") else ""
    raise UserError(f"{path} is not a config file, nor the name of a shipped config.{hint}")


def read_layers(path: Path) -> Tree:
    """The file merged over its `_base_`, which is one config or a list of them."""
    files_read = 0

    def read(path: Path, chain: tuple[Path, ...]) -> Tree:
        nonlocal files_read
        if path.resolve() in chain:
            raise UserError(f"_base_ forms a cycle: {' -> '.join(map(str, [*chain, path]))}")
        if (files_read := files_read + 1) > MAX_FILES:
            raise UserError(f"{chain[0]} draws on more than {MAX_FILES} files through _base_")
        tree = read_yaml(path)
        if not isinstance(tree, dict):
            raise UserError(f"{path} should hold sections such as `Global:` and `Arch:`")
        bases = tree.pop("_base_", None) or []
        merged: Tree = {}
        for base in bases if isinstance(bases, list) else [bases]:
            base_path = find_config(str(base).replace("\\", "/"), path.parent)
            _merge(merged, read(base_path, (*chain, path.resolve())))
        return _merge(merged, tree)

    return read(path, ())


def _merge(base: Tree, layer: Tree) -> Tree:
    for key, value in sorted(layer.items(), key=lambda item: item[0] != "name"):
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            _merge(base[key], value)
        else:
            _assign(base, key, value)
    return base


def _assign(section: Tree, key: str, value: Any) -> None:
    """Set a key. A new `name` keeps only those earlier settings that its component also has."""
    if key == "name" and section.get("name", value) != value:
        section[INHERITED] = list(section)
    if key in section.get(INHERITED, ()):
        section[INHERITED].remove(key)
    section[key] = value


def apply_overrides(tree: Tree, overrides: Iterable[str]) -> None:
    parsed = [parse_override(override) for override in overrides]
    # Names go first, so that a setting given with `-o` never counts as inherited.
    for key, value in sorted(parsed, key=lambda pair: not pair[0].endswith(".name")):
        set_key(tree, key, value)


def parse_override(override: str) -> tuple[str, Any]:
    key, equals, typed = override.partition("=")
    key, text = key.strip(), typed.strip()
    if not equals or "" in key.split(".") or key.count(".") > MAX_DEPTH:
        raise UserError(f"-o {override}: write an override as Key.path=value")
    if key.endswith(_PATH_KEYS):  # A path such as `runs/#1` or `0.10` is not YAML.
        return key, None if text in _DEFAULTS else text
    text = text or typed  # A space or a tab is a value too.
    if key.endswith(_TEXT_KEYS) or _ONE_SIGN.fullmatch(text):
        return key, None if text in _DEFAULTS else _as_typed(text)
    return key, parse_yaml(text, f"-o {key}")


def _as_typed(text: str) -> str:
    """Only quotes around the whole are YAML. `\\t` is a tab, which is hard to type in a shell."""
    if text[0] == text[-1] in "\"'":
        with suppress(UserError):
            text = str(parse_yaml(text, text))
    return "\t" if text == "\\t" else text


def set_key(tree: Tree, key: str, value: Any) -> None:
    """Set a dotted key, in which a number picks an item of a list."""
    steps = key.split(".")
    section: Any = tree
    for depth, step in enumerate(steps):
        parent, last = ".".join(steps[:depth]), depth == len(steps) - 1
        if isinstance(section, list):
            if not step.isdecimal() or int(step[:9]) >= len(section):
                raise UserError(f"-o {key}: {parent} is a list of {len(section)}, numbered from 0")
            if last:
                section[int(step)] = value
            section = section[int(step)]
        elif not isinstance(section, dict):
            raise UserError(f"-o {key}: {parent} is a single value and has no {step}")
        elif depth and steps[depth - 1].isdecimal() and len(section) == 1 and step not in section:
            raise UserError(f"-o {key}: {parent} is {next(iter(section))}, not {step}")
        else:
            current = section.get(step)
            if not last and step != "name" and isinstance(current, str) and current[:1].isupper():
                current = {"name": current}  # A component that was given by its name alone.
            _assign(section, step, value if last else {} if current is None else current)
            section = section[step]
