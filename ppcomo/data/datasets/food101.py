"""Food-101 (Bossard, Guillaumin and Van Gool, ECCV 2014)."""

import json
from pathlib import Path

from ppcomo.data.download import Download
from ppcomo.data.published import Piece, Published, by_class_folder
from ppcomo.data.source import SOURCES, Dataset
from ppcomo.utils.errors import UserError
from ppcomo.utils.files import read_text


@SOURCES.register
class Food101(Published):
    folder = "food-101"
    pieces = (
        Piece(
            Download(
                "http://data.vision.ee.ethz.ch/cvl/food-101.tar.gz",
                "md5:85eeb15f3717b99a5da872d97d918f87",
            ),
            gives=["meta/train.json", "images"],
            inside=folder,
        ),
    )

    def read_split(self, root: Path, train: bool) -> Dataset:
        training = _listed(root / "meta/train.json")
        listed = training if train else _listed(root / "meta/test.json")
        files = [file for name in sorted(listed) for file in listed[name]]
        return by_class_folder(root / "images", files, sorted(training))


def _listed(path: Path) -> dict[str, list[str]]:
    text = read_text(path)
    try:
        return {name: [stem + ".jpg" for stem in stems] for name, stems in json.loads(text).items()}
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise UserError(f"{path} is damaged: it should map each class to its images") from None
