"""PaddleClas's `class_id_map_file`: a line `number name` for each class."""

import logging
import re
from pathlib import Path

from ppcomo.data.classes import is_number, number_of
from ppcomo.utils.errors import UserError
from ppcomo.utils.files import numbered_lines

log = logging.getLogger(__name__)
_LINE = re.compile(r"([0-9]{1,9})\s+(.+)")


def class_names(path: Path | None, recorded: list[str] | None, class_num: int) -> list[str] | None:
    """The names in the file, if there is one, else those that came with the weights."""
    if path is None:
        return recorded
    numerals = [number_of(name) for name in recorded or () if is_number(name)]
    numerals = numerals if len(numerals) == class_num else []
    names: dict[int, str] = {}
    for number, line in numbered_lines(path):
        where = f"{path}, line {number}"
        if not (found := _LINE.fullmatch(line)):
            raise UserError(f"{where}: expected a class number and a name, not {line[:200]!r}")
        if (label := int(found[1])) >= class_num and label not in numerals:
            cause = "The file is for another network" if 0 in names else "Do they start at 1?"
            raise UserError(f"{where}: the classes are 0 to {class_num - 1}, not {label}. {cause}")
        if label in names:
            raise UserError(f"{where}: class {label} is already named {names[label]}")
        names[label] = found[2]
    if not names:
        raise UserError(f"{path} names no classes")
    # Classes from folders such as `7` are what the file calls 7, wherever the network has them.
    numbers = numerals if set(numerals) >= names.keys() else list(range(class_num))
    if strays := names.keys() - set(numbers):
        raise UserError(f"{path}: the classes are 0 to {class_num - 1}, not {max(strays)}")
    if unnamed := class_num - len(names):
        log.warning("%s leaves out %d classes, which keep their names or numbers", path, unnamed)
    before = recorded or list(map(str, numbers))
    after = [names.get(number, name) for number, name in zip(numbers, before, strict=True)]
    known = {name.casefold() for name in recorded or ()}
    for old, new in zip(before, after, strict=True):
        if new.casefold() in known and new.casefold() != old.casefold():
            raise UserError(
                f"{path} gives the name {new} to the class that was trained as {old}. Leave "
                f"class_id_map_file out, or number the classes as the network does: "
                f"{', '.join(f'{n} {name}' for n, name in enumerate(before[:5]))}, ..."
            )
    return after
