"""Stanford Dogs (Khosla, Jayadevaprakash, Yao and Fei-Fei, FGVC 2011), as whole images."""

from pathlib import Path

from ppcomo.data.download import Download
from ppcomo.data.published import Piece, Published, by_class_folder, class_of
from ppcomo.data.source import SOURCES, Dataset
from ppcomo.utils.errors import UserError

SITE = "http://vision.stanford.edu/aditya86/ImageNetDogs"


@SOURCES.register
class StanfordDogs(Published):
    folder = "stanford_dogs"
    pieces = (
        Piece(
            Download(
                f"{SITE}/images.tar",
                "sha256:a443fc2f9a851aa1a7b8e4fa4af94b8459fce2c9f5a2f4dd4669cf9673a4ec58",
                snapshot="20250724000413",
            ),
            gives=["Images"],
        ),
        Piece(
            Download(
                f"{SITE}/lists.tar",
                "sha256:34b47cacd9a98b5d150e084f24d29391c084c55272295ec65c85651bc35f4d6c",
                snapshot="20241221112710",
            ),
            gives=["train_list.mat", "test_list.mat"],
        ),
    )

    def read_split(self, root: Path, train: bool) -> Dataset:
        training = _listed(root / "train_list.mat")
        names = dict.fromkeys(class_of(file) for file in sorted(training, key=training.__getitem__))
        files = training if train else _listed(root / "test_list.mat")
        return by_class_folder(root / "Images", list(files), list(names))


def _listed(path: Path) -> dict[str, int]:
    """Each file's label. The labels give the order of the classes, which is not alphabetical."""
    from scipy.io import loadmat

    try:
        content = loadmat(str(path))
        files = [str(cell[0]) for cell in content["file_list"].ravel()]
        return dict(zip(files, content["labels"].ravel().tolist(), strict=True))
    except Exception as error:  # A damaged file can make the parser raise anything.
        raise UserError(f"{path} is damaged or is not Stanford Dogs' list ({error!r})") from None
