"""A made-up concept set with Broden's sizes and kinds of label, for timing a dissection."""

from pathlib import Path

import numpy as np
from PIL import Image

from ppcomo.benchmark.samples import photo
from ppcomo.dissect.broden import CATEGORIES
from ppcomo.utils.tables import write_csv

CONCEPTS = 1200
MASKS = {"object": 1, "part": 2, "material": 1, "color": 1}
"""For each image. The other two categories label it whole."""
_IMAGE_SIDE, _MASK_SIDE, _PATCHES = 224, 112, 4


def write_concept_set(folder: Path, images: int, repeats: int = 1) -> Path:
    """index.csv lists each of the images `repeats` times."""
    random = np.random.default_rng(0)
    (folder / "images").mkdir(parents=True)
    numbers = dict(zip(CATEGORIES, np.arange(1, CONCEPTS + 1).reshape(6, -1), strict=True))
    labels = [[n, f"{name} {n}", f"{name}(1)"] for name, its in numbers.items() for n in its]
    write_csv(folder / "label.csv", ["number", "name", "category"], labels)

    def mask(name: str, category: str) -> str:
        patches = random.choice(numbers[category], (_PATCHES, _PATCHES))
        colours = np.dstack([patches % 256, patches // 256, 0 * patches]).astype(np.uint8)
        picture = Image.fromarray(colours).resize((_MASK_SIDE,) * 2, Image.Resampling.NEAREST)
        picture.save(folder / f"images/{name}.png")
        return f"{name}.png"

    rows = []
    for image in range(images):
        photo(_IMAGE_SIDE, _IMAGE_SIDE, random).save(folder / f"images/{image}.jpg")
        cells = [
            ";".join(mask(f"{image}_{name}{layer}", name) for layer in range(MASKS.get(name, 0)))
            or random.choice(numbers[name])
            for name in CATEGORIES
        ]
        rows.append([f"{image}.jpg", _MASK_SIDE, _MASK_SIDE, *cells])
    write_csv(folder / "index.csv", ["image", "sh", "sw", *CATEGORIES], rows * repeats)
    return folder
