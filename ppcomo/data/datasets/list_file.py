"""PaddleClas's list files: a line `path label` for each image."""

import os
from pathlib import Path
from typing import Literal

from ppcomo.data.classes import is_number, labelled, own_names
from ppcomo.data.layout.label_files import read_list
from ppcomo.data.source import SOURCES, Found, Request, Source, split_of_section
from ppcomo.utils.errors import UserError
from ppcomo.utils.settings import Location


@SOURCES.register
class ImageNetDataset(Source):
    """Paths are relative to `image_root`, by default the list's own folder."""

    cls_label_path: Location
    image_root: Location | None = None
    delimiter: str = " "
    relabel: Literal[False] = False

    standard_split = False

    def place(self, data_dir: Path) -> Path:
        return self.image_root or self.cls_label_path.parent

    def find(self, request: Request) -> Found:
        if not (root := self.place(request.data_dir)).is_dir():
            raise UserError(f"image_root {root} is not a folder")
        rows, home = read_list(self.cls_label_path, self.delimiter), str(root)
        paths = [os.path.join(home, file) for file in rows.files]  # noqa: PTH118 (ten times faster)
        names = None if all(map(is_number, set(rows.labels))) else own_names(rows.labels)
        dataset = labelled(paths, rows.labels, rows.locate, names)
        split = split_of_section(request, self.cls_label_path)
        return Found.of({split: dataset}, {split: self.cls_label_path.name})
