"""MIT Indoors, 67 scenes (Quattoni and Torralba, CVPR 2009)."""

from pathlib import Path

from ppcomo.data.download import Download
from ppcomo.data.published import Piece, Published, by_class_folder, class_of, listed_lines
from ppcomo.data.source import SOURCES, Dataset
from ppcomo.utils.errors import UserError

ARCHIVE = Download(
    "http://groups.csail.mit.edu/vision/LabelMe/NewImages/indoorCVPR_09.tar",
    "sha1:0b252516e746ba428b96af408d2e8162d9b08ac5",  # As vipy checks it; MIT publishes none.
    snapshot="20210422054918",
)
TRAIN, TEST = "TrainImages.txt", "TestImages.txt"


@SOURCES.register
class MitIndoors(Published):
    folder = "indoorCVPR_09"
    pieces = (
        Piece(ARCHIVE, gives=["Images"]),
        Piece(Download(f"https://web.mit.edu/torralba/www/{TRAIN}", None), gives=[TRAIN]),
        Piece(Download(f"https://web.mit.edu/torralba/www/{TEST}", None), gives=[TEST]),
    )

    def read_split(self, root: Path, train: bool) -> Dataset:
        training = _listed(root / TRAIN)
        files = training if train else _listed(root / TEST)
        return by_class_folder(root / "Images", files, sorted(set(map(class_of, training))))


def _listed(path: Path) -> list[str]:
    files = []
    for place, line in listed_lines(path):
        if line.count("/") != 1 or line.startswith(("/", "<")):
            raise UserError(f"{place}: expected <class>/<file>, but found {line[:200]!r}")
        files.append(line)
    return files
