"""PaddleClas's list files: a line `path label` for each image."""

import os
import re
from array import array
from typing import Literal

import numpy as np

from ppcomo.data.source import SOURCES, Dataset, Request, Source
from ppcomo.errors import UserError
from ppcomo.files import numbered_lines
from ppcomo.settings import Location

_LABEL = re.compile(r"(-?[0-9]{1,9})(?:\.0*)?")


@SOURCES.register
class ImageNetDataset(Source):
    """Paths are relative to `image_root`, by default the list's own folder."""

    cls_label_path: Location
    image_root: Location | None = None
    delimiter: str = " "
    relabel: Literal[False] = False

    def read(self, request: Request) -> Dataset:
        root = self.image_root or self.cls_label_path.parent
        if not root.is_dir():
            raise UserError(f"image_root {root} is not a folder")
        paths: list[str] = []
        labels, line_numbers = array("q"), array("q")
        for number, line in numbered_lines(self.cls_label_path):
            if line := line.strip(self.delimiter):
                path, label = self._parse(line, number)
                paths.append(os.path.join(root, path))  # noqa: PTH118 (ten times faster)
                labels.append(label)
                line_numbers.append(number)
        return Dataset(paths, np.array(labels), locate=lambda i: self._line(line_numbers[i]))

    def _parse(self, line: str, number: int) -> tuple[str, int]:
        fields = [_unquoted(field) for field in line.rsplit(self.delimiter.strip(" ") or None, 1)]
        if len(fields) < 2 or not (label := _LABEL.fullmatch(fields[1])):
            raise UserError(
                f"{self._line(number)}: expected a path and a class number, separated by the "
                f"`delimiter` {self.delimiter!r}, but found {line[:200]!r}"
            )
        # The list's bytes name the file, whatever the locale makes of them.
        return os.fsdecode(fields[0].replace("\\", "/").encode()), int(label[1])

    def _line(self, number: int) -> str:
        return f"{self.cls_label_path}, line {number}"


def _unquoted(field: str) -> str:
    field = field.strip()
    return field[1:-1] if len(field) > 1 and field[0] == field[-1] in "\"'" else field
