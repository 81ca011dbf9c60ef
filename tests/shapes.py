"""Small pictures of shapes that a tiny network learns, and folders of them."""

from pathlib import Path

import numpy as np
from PIL import Image

KINDS = ("cross", "frame", "square")


def shape(kind, random, size=(32, 32), centre=None):
    """Greys from 0 to 1: a light shape on noise."""
    width, height = size
    x, y = centre or random.integers(-3, 4, 2) + np.array(size) // 2
    down, across = np.mgrid[-y : height - y, -x : width - x]
    reach = np.maximum(abs(down), abs(across))
    mask = {
        "cross": np.minimum(abs(down), abs(across)) < 2,
        "frame": reach > 5,
        "square": True,
        "rising": abs(down + across) < 3,
        "falling": abs(down - across) < 3,
    }[kind] & (reach < 9)
    return 0.7 * mask + 0.3 * random.random((height, width))


def save(path, pixels, **options):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = (255 * pixels).astype(np.uint8) if pixels.dtype == np.float64 else pixels
    Image.fromarray(pixels).save(path, **options)


def write_classes(root, count, classes=KINDS, draw=shape, seed=None, suffix=".png"):
    """root/<class>/<n>.png. Each root gets its own pictures, unless `seed` says otherwise."""
    random = np.random.default_rng(list(str(root).encode()) if seed is None else seed)
    for name in classes:
        for number in range(count):
            save(Path(root, name, f"{number}{suffix}"), draw(name, random))
    return Path(root)


def write_splits(root, train=40, val=10, **options):
    write_classes(Path(root, "train"), train, **options)
    write_classes(Path(root, "val"), val, **options)
    return Path(root)


def noise(name, random):
    return random.random((8, 8))
