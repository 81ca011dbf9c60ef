"""Made-up data sets on disk, for timing what reads them."""

import pickle
import shutil
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ppcomo.utils.tables import write_csv

Size = tuple[int, int]
CLASSES = 100
CONCEPTS = 1200
MASKS = {"object": 1, "scene": 0, "part": 2, "material": 1, "texture": 0, "color": 1}
"""For each image of a concept set. A category that has none labels the image whole."""


def _write_photos(folder: Path, size: Size, suffix: str, count: int, quality: int) -> None:
    """Detail at every scale, so that they compress about as well as photographs."""
    folder.mkdir(parents=True, exist_ok=True)
    (width, height), random = size, np.random.default_rng(0)
    for number in range(count):
        pixels = np.full((height, width, 3), 128.0)
        for step in (1, 4, 16, 64):
            shape = (height // step + 1, width // step + 1, 3)
            noise = Image.fromarray(random.integers(256, size=shape, dtype=np.uint8))
            smooth = np.asarray(noise.resize(size, Image.Resampling.BICUBIC))
            pixels += (smooth - 128.0) * step**0.4 / 10
        photo = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
        photo.save(folder / f"{number}{suffix}", quality=quality)


def write_list(folder: Path, size: Size, suffix: str, files: int, lines: int) -> dict[str, Any]:
    """The `dataset` section of a list file of `lines` entries, which go round `files` photos."""
    _write_photos(folder, size, suffix, files, quality=90)
    path = folder / f"{lines}.txt"
    path.write_text("".join(f"{n % files}{suffix} {n % CLASSES}\n" for n in range(lines)))
    return {"name": "ImageNetDataset", "image_root": str(folder), "cls_label_path": str(path)}


def write_cifar100(folder: Path, count: int) -> dict[str, Any]:
    """The `dataset` section of an archive in CIFAR-100's layout."""
    planes = np.random.default_rng(0).integers(256, size=(count, 3072), dtype=np.uint8)
    files = {
        "meta": {b"fine_label_names": [str(n) for n in range(CLASSES)]},
        "train": {b"data": planes, b"fine_labels": [n % CLASSES for n in range(count)]},
    }
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_bytes(pickle.dumps(content, protocol=4))
    return {"name": "Cifar100", "data_file": shutil.make_archive(str(folder), "tar", folder)}


def write_concept_set(folder: Path, images: int, repeats: int = 1) -> Path:
    """With Broden's sizes and kinds of label. index.csv lists each image `repeats` times."""
    _write_photos(folder / "images", (224, 224), ".jpg", images, quality=75)
    random, side = np.random.default_rng(0), 112
    numbers = dict(zip(MASKS, np.arange(1, CONCEPTS + 1).reshape(len(MASKS), -1), strict=True))
    labels = [[n, f"{name} {n}", f"{name}(1)"] for name, its in numbers.items() for n in its]
    write_csv(folder / "label.csv", ["number", "name", "category"], labels)

    def cell(image: int, category: str) -> object:
        names = [f"{image}_{category}{layer}.png" for layer in range(MASKS[category])]
        for name in names:
            patches = random.choice(numbers[category], (4, 4))
            colours = np.dstack([patches % 256, patches // 256, 0 * patches]).astype(np.uint8)
            mask = Image.fromarray(colours).resize((side, side), Image.Resampling.NEAREST)
            mask.save(folder / "images" / name)
        return ";".join(names) or random.choice(numbers[category])

    rows = [[f"{n}.jpg", side, side, *(cell(n, it) for it in MASKS)] for n in range(images)]
    write_csv(folder / "index.csv", ["image", "sh", "sw", *MASKS], rows * repeats)
    return folder
