"""Concept sets whose contents the tests know, and the rules of dissection written out slowly."""

import csv
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

CATEGORIES = ["color", "object", "part", "material", "scene", "texture"]
LABELS = {
    1: ("red", "color(9)"),
    2: ("blue", "color(9)"),
    7: ("dog", "object(9)"),
    256: ("cat", "object(9);part(1)"),
    257: ("head", "part(9)"),
    300: ("leg", "part(9)"),
    513: ("wood", "object(3);material(36)"),
    700: ("glass", "material(4)"),
    1100: ("street", "scene(5)"),
    1101: ("kitchen", "scene(5)"),
    40000: ("striped", "texture(2)"),
    40001: ("never seen", "texture(1)"),
}
PRIMARY = {number: text.partition("(")[0] for number, (_, text) in LABELS.items()}
PRIMARY[513] = "material"
COLUMNS = {
    "color": [1, 2],
    "object": [7, 256, 513],
    "part": [257, 300, 256],
    "material": [513, 700],
    "scene": [1100, 1101],
    "texture": [40000],
}


@dataclass
class Sample:
    image: np.ndarray
    size: tuple
    cells: dict
    """Category -> label numbers, and masks as arrays of label numbers."""


def random_samples(count, seed=0, side=16):
    """Cells that are empty, numbers, masks or both; masks overlap and repeat each other."""
    random, samples = np.random.default_rng(seed), []
    for _ in range(count):
        size = [(12, 12), (10, 14), (21, 9)][random.integers(3)]
        cells = {}
        for category, numbers in COLUMNS.items():
            masks = [
                random.choice([0, *numbers], (7, 5)).repeat(3, 0).repeat(3, 1)[: size[0], : size[1]]
                for _ in range(random.choice([0, 0, 1, 2, 3]))
            ]
            whole = random.choice([0, *numbers], random.choice([0, 0, 0, 1, 2])).tolist()
            cells[category] = [*masks, *whole]
        samples.append(Sample(random.integers(256, size=(side, side, 3), dtype="u1"), size, cells))
    return samples


def write_set(folder, samples, labels=LABELS):
    (folder / "images/all").mkdir(parents=True)

    def cell_item(item, name):
        if isinstance(item, int):
            return str(item)
        colours = np.dstack([item % 256, item // 256, np.zeros_like(item)]).astype("u1")
        Image.fromarray(colours).save(folder / "images" / name)
        return name

    rows = [["image", "split", "ih", "iw", "sh", "sw", *CATEGORIES]]
    for n, sample in enumerate(samples):
        Image.fromarray(sample.image).save(folder / f"images/all/{n}.png")
        cells = [
            ";".join(
                cell_item(item, f"all/{n}_{name}{k}.png")
                for k, item in enumerate(sample.cells.get(name, []))
            )
            for name in CATEGORIES
        ]
        rows.append([f"all/{n}.png", "train", *sample.image.shape[:2], *sample.size, *cells])
    write_rows(folder / "index.csv", rows)
    listed = [[number, name, text, 1, 1.0, ""] for number, (name, text) in labels.items()]
    header = ["number", "name", "category", "frequency", "coverage", "syns"]
    write_rows(folder / "label.csv", [header, *listed])
    return folder


def write_rows(path, rows, **dialect):
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **dialect).writerows(rows)


def read_rows(path):
    with Path(path).open(newline="", encoding="utf-8-sig") as file:
        return list(csv.reader(file))


def read_records(path):
    header, *rows = read_rows(path)
    return [dict(zip(header, row, strict=True)) for row in rows]


def upsample(values, size):
    """Bilinear, with the pixels' centres aligned, one pixel at a time."""

    def between(line, place, count):
        at = min(max((place + 0.5) * len(line) / count - 0.5, 0), len(line) - 1)
        low, high = line[math.floor(at)], line[math.ceil(at)]
        return low + (high - low) * (at % 1)

    wide = [[between(row, x, size[1]) for x in range(size[1])] for row in values.tolist()]
    columns = list(zip(*wide, strict=True))
    return np.array([[between(it, y, size[0]) for it in columns] for y in range(size[0])])


def literal_iou(maps, samples):
    """Units x LABELS, from images x units x height x width."""

    def region(sample, number):
        covered = np.zeros(sample.size, bool)
        for items in sample.cells.values():
            for item in items:
                covered |= item == number
        return covered

    regions = [{number: region(sample, number) for number in LABELS} for sample in samples]
    table = np.zeros((maps.shape[1], len(LABELS)))
    for unit in range(maps.shape[1]):
        threshold = np.quantile(maps[:, unit].astype(float), 0.995)
        actives = [upsample(maps[n, unit], it.size) > threshold for n, it in enumerate(samples)]
        for column, number in enumerate(LABELS):
            overlap = active_area = concept_area = 0
            for active, its in zip(actives, regions, strict=True):
                overlap += (active & its[number]).sum()
                concept_area += its[number].sum()
                if any(its[other].any() for other in LABELS if PRIMARY[other] == PRIMARY[number]):
                    active_area += active.sum()
            if overlap:
                table[unit, column] = overlap / (active_area + concept_area - overlap)
    return table
