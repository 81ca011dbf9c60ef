"""The images that `infer` is pointed at: a file, a folder, or a text file that lists some."""

import logging
import os
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from ppcomo.data.images import find_images
from ppcomo.data.layout.label_files import LIST_SUFFIXES
from ppcomo.utils.errors import UserError
from ppcomo.utils.files import read_text

log = logging.getLogger(__name__)
_LABEL = re.compile(r"(?<=\S)\s+-?[0-9]{1,9}$")


def images_at(given: str) -> Iterator[str]:
    """Refuses a missing or empty place at once, and finds the rest of the images on demand."""
    path = Path(given).expanduser()
    if not given or not path.exists():
        raise UserError(f"{given or 'an empty path'}: no such file or folder")
    if path.is_dir():
        found = _in_folder(path)
    elif path.suffix.lower() in LIST_SUFFIXES:
        found = _listed(path)
    else:
        found = iter([str(path)])
    if (first := next(found, None)) is None:
        raise UserError(f"{given} holds no images")
    return chain([first], found)


def _in_folder(folder: Path) -> Iterator[str]:
    others: list[str] = []
    yield from find_images(folder, others.append)
    if others:
        log.info(
            "Left out %d files that aren't readable images, such as %s", len(others), others[0]
        )


def _listed(path: Path) -> Iterator[str]:
    for line in re.finditer(r"[^\n]+", read_text(path)):
        if text := line[0].strip():
            yield _locate(text, path.parent)


def _locate(line: str, folder: Path) -> str:
    """A line is a path, from the list's folder or the current one. A label may follow it."""
    spellings = [_LABEL.sub("", line).strip("\"'").replace("\\", "/"), line]
    places = [str(root / name) for root in (folder, Path()) for name in spellings]
    return next(filter(os.path.isfile, places), places[0])
