"""Made-up data sets on disk, for timing what reads them."""

import io
import pickle
import tarfile
from pathlib import Path

import numpy as np
from PIL import Image


def photo(width: int, height: int, random: np.random.Generator) -> Image.Image:
    """Detail at every scale, so that it compresses about as well as a photograph."""
    pixels = np.full((height, width, 3), 128.0)
    for step in (1, 4, 16, 64):
        shape = (height // step + 1, width // step + 1, 3)
        noise = Image.fromarray(random.integers(256, size=shape, dtype=np.uint8))
        smooth = np.asarray(noise.resize((width, height), Image.Resampling.BICUBIC))
        pixels += (smooth - 128.0) * step**0.4 / 10
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def write_list(folder: Path, size: tuple[int, int], suffix: str, files: int, lines: int) -> Path:
    """A list file of `lines` entries, which go round `files` pictures."""
    folder.mkdir(exist_ok=True)
    random = np.random.default_rng(0)
    for number in range(files):
        photo(*size, random).save(folder / f"{number}{suffix}", quality=90)
    path = folder / f"{lines}.txt"
    path.write_text("".join(f"{n % files}{suffix} {n % 100}\n" for n in range(lines)))
    return path


def write_cifar100(folder: Path, count: int) -> Path:
    planes = np.random.default_rng(0).integers(256, size=(count, 3072), dtype=np.uint8)
    files = {
        "meta": {b"fine_label_names": [str(n) for n in range(100)]},
        "train": {b"data": planes, b"fine_labels": [n % 100 for n in range(count)]},
    }
    with tarfile.open(path := folder / "cifar.tar", "w") as archive:
        for name, content in files.items():
            data = pickle.dumps(content, protocol=4)
            member = tarfile.TarInfo(f"cifar-100-python/{name}")
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return path
