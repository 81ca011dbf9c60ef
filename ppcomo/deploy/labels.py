"""PaddleClas's `class_id_map_file`: a line `number name` for each class."""

import logging
import re
from pathlib import Path

from ppcomo.errors import UserError
from ppcomo.files import numbered_lines

log = logging.getLogger(__name__)
_LINE = re.compile(r"([0-9]{1,9})\s+(.+)")


def class_names(path: Path | None, recorded: list[str] | None, class_num: int) -> list[str] | None:
    """The names in the file, if there is one, else those that came with the weights."""
    if path is None:
        return recorded
    names: dict[int, str] = {}
    for number, line in numbered_lines(path):
        where = f"{path}, line {number}"
        if not (found := _LINE.fullmatch(line)):
            raise UserError(f"{where}: expected a class number and a name, not {line[:200]!r}")
        if (label := int(found[1])) >= class_num:
            cause = "The file is for another network" if 0 in names else "Do they start at 1?"
            raise UserError(f"{where}: the classes are 0 to {class_num - 1}, not {label}. {cause}")
        if label in names:
            raise UserError(f"{where}: class {label} is already named {names[label]}")
        names[label] = found[2]
    if not names:
        raise UserError(f"{path} names no classes")
    if unnamed := class_num - len(names):
        log.warning("%s leaves out %d classes, which go by their numbers", path, unnamed)
    return [names.get(label, str(label)) for label in range(class_num)]
