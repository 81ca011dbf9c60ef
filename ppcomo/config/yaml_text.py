"""YAML as people mean it, within limits of size and nesting."""

import re
from pathlib import Path
from typing import Any

import yaml

from ppcomo.utils.errors import UserError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 32
MAX_VALUES = 100_000

_SCALARS = {
    "null": r"~|null|Null|NULL|None|none|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?[0-9]{1,100}",
    "float": r"[-+]?(\.[0-9]+|[0-9]+\.[0-9]*|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?",
    "merge": r"<<",
}


class _Loader(yaml.SafeLoader):
    """YAML 1.2's scalars, and `None`. PyYAML's own read 1e-3 as text and 010 as eight."""

    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012


for _tag, _pattern in _SCALARS.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"(?:{_pattern})$"), None)
_Loader.add_constructor("tag:yaml.org,2002:int", lambda _, node: int(node.value))


def read_yaml(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    if len(text) > MAX_BYTES:
        raise UserError(f"{path} is too large for a config: the limit is {MAX_BYTES // 1024} KiB")
    return parse_yaml(text, str(path))


def parse_yaml(text: str | bytes, source: str) -> Any:
    try:
        loader = _Loader(text)
        if (root := loader.get_single_node()) is None:
            return None
        _check_nodes(root)
        return _unshared(loader.construct_document(root))
    except RecursionError:
        raise UserError(f"{source} is nested more than {MAX_DEPTH} deep") from None
    except yaml.MarkedYAMLError as error:
        mark: Any = error.problem_mark
        # As a literal, so that tabs and no-break spaces show.
        nearby = mark.buffer[max(0, mark.pointer - 40) : mark.pointer + 10].rstrip("\0")
        raise UserError(
            f"{source}, line {mark.line + 1}: not valid YAML: {error.problem}, near {nearby!r}"
        ) from None
    except yaml.reader.ReaderError:
        raise UserError(f"{source} is not UTF-8 text; save it as UTF-8") from None
    except (ValueError, LookupError, AttributeError) as error:  # Ours, or a tag that doesn't fit.
        raise UserError(f"{source}: {error}") from None


def _check_nodes(root: yaml.Node) -> None:
    """Walk the document with its aliases followed, before anything is built from it."""
    pending, seen = [(root, 0)], 1
    while pending:
        node, depth = pending.pop()
        if depth > MAX_DEPTH:
            raise RecursionError
        if isinstance(node, yaml.ScalarNode):
            continue
        children = node.value
        if isinstance(node, yaml.MappingNode):
            _refuse_repeated_keys(node)
            children = [child for pair in children for child in pair]
        if (seen := seen + len(children)) > MAX_VALUES:
            raise UserError(f"more than {MAX_VALUES:,} values, with its aliases written out")
        pending += [(child, depth + 1) for child in children]


def _refuse_repeated_keys(mapping: yaml.MappingNode) -> None:
    names = set()
    for key, _ in mapping.value:
        if isinstance(key, yaml.ScalarNode) and key.value != "<<":
            if key.value in names:
                raise UserError(
                    f"{key.value} is set a second time on line {key.start_mark.line + 1}"
                )
            names.add(key.value)


def _unshared(value: Any) -> Any:
    """A copy in which aliases are separate objects, so that an override changes one place."""
    if isinstance(value, dict):
        return {key: _unshared(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_unshared(item) for item in value]
    return None if value == "None" else value
