"""An evaluation in detail: each image's prediction, each class's scores, and the confusions."""

import logging
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING
from unicodedata import east_asian_width

import numpy as np

from ppcomo.data.batches import Batch, Batches
from ppcomo.utils.arrays import log_softmax
from ppcomo.utils.files import write_whole
from ppcomo.utils.tables import write_csv

if TYPE_CHECKING:
    from matplotlib.figure import Figure

log = logging.getLogger(__name__)
MAX_NAMED_CLASSES, MAX_COUNTED_CLASSES, MAX_DRAWN_CLASSES = 260, 25, 1000
"""In the picture: up to which it names the classes, prints the counts, and has a row for each."""
MAX_NAME_WIDTH = 30
"""In Latin letters. A Chinese character takes the room of two."""


class Predictions:
    """Give `observe` to `evaluate`, then call `write`."""

    def __init__(self, batches: Batches, class_names: list[str] | None) -> None:
        self._dataset, self._group = batches.dataset, batches.group
        numbers = [str(number) for number in range(batches.class_num)]
        self._names = class_names or batches.dataset.class_names or numbers
        self._predicted = np.full(len(batches.dataset), -1)
        """-1 for an image that was skipped."""
        self._scores: np.ndarray = np.zeros(len(batches.dataset))

    def observe(self, batch: Batch, logits: np.ndarray) -> None:
        self._predicted[batch.indices] = logits.argmax(axis=1)
        self._scores[batch.indices] = np.exp(log_softmax(logits).max(axis=1))

    def write(self, folder: Path) -> None:
        shares = self._group.all_gather(lambda: (self._predicted, self._scores))
        # Each image was seen by one process, and is at its lowest value in the others.
        self._predicted, self._scores = (np.max(it, axis=0) for it in zip(*shares, strict=True))
        if self._group.is_main:
            self._write(folder)

    def _write(self, folder: Path) -> None:
        seen = np.flatnonzero(self._predicted >= 0)
        labels, predicted = self._dataset.labels[seen], self._predicted[seen]
        header = ["image", "class_id", "class", "predicted_id", "predicted", "score", "correct"]
        write_csv(folder / "predictions.csv", header, self._image_rows(seen))
        header = ["class_id", "class", "precision", "recall", "f1", "images"]
        write_csv(folder / "per_class.csv", header, _class_rows(labels, predicted, self._names))
        _draw_confusions(labels, predicted, self._names, folder / "confusion_matrix.png")
        log.info("Wrote per_class.csv, confusion_matrix.png and predictions.csv in %s", folder)

    def _image_rows(self, indices: np.ndarray) -> Iterator[list[object]]:
        images, names = self._dataset.images, self._names
        for index in indices.tolist():
            label, guess = int(self._dataset.labels[index]), int(self._predicted[index])
            image = images[index] if isinstance(images, list) else index
            score = round(float(self._scores[index]), 6)
            yield [image, label, names[label], guess, names[guess], score, int(label == guess)]


def _class_rows(
    labels: np.ndarray, predicted: np.ndarray, names: list[str]
) -> Iterator[list[object]]:
    """A score is left empty where it would be 0 / 0."""
    images, guesses, hits = (
        np.bincount(classes, minlength=len(names)).tolist()
        for classes in (labels, predicted, labels[labels == predicted])
    )
    for number, name in enumerate(names):
        wholes = guesses[number], images[number], (guesses[number] + images[number]) / 2
        scores = [round(hits[number] / whole, 6) if whole else None for whole in wholes]
        yield [number, name, *scores, images[number]]


def _draw_confusions(
    labels: np.ndarray, predicted: np.ndarray, names: list[str], path: Path
) -> None:
    from ppcomo.utils.pages.charts import chart_style
    from ppcomo.utils.pages.fonts import legible

    named = names if len(names) <= MAX_NAMED_CLASSES else []
    with chart_style(named), write_whole(path) as file:
        ticks = [_shortened(legible(name, f"class {n}")) for n, name in enumerate(named)]
        _confusion_matrix(labels, predicted, len(names), ticks).savefig(file, format="png", dpi=110)


def _shortened(name: str) -> str:
    widths = accumulate(1 + (east_asian_width(it) in ("W", "F")) for it in name)
    fitting = sum(width <= MAX_NAME_WIDTH for width in widths)
    return name if fitting == len(name) else f"{name[: fitting - 1]}…"


def _confusion_matrix(
    labels: np.ndarray, predicted: np.ndarray, classes: int, ticks: list[str]
) -> "Figure":
    from matplotlib.colors import PowerNorm
    from matplotlib.figure import Figure

    edges = (-0.5, classes - 0.5)
    counts, *_ = np.histogram2d(labels, predicted, min(classes, MAX_DRAWN_CLASSES), [edges, edges])
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    side = min(5 + 0.11 * classes, 30) if ticks else 14
    figure = Figure((side + 1, side), layout="constrained")
    axes = figure.add_subplot(xlabel="predicted class", ylabel="true class")
    axes.grid(False)
    axes.spines[:].set_visible(True)
    # The square root lets rare confusions show beside the diagonal.
    norm, extent = PowerNorm(0.5, 0, 1), (*edges, *edges[::-1])
    picture = axes.imshow(shares, "Blues", norm, interpolation="nearest", extent=extent)
    figure.colorbar(picture, shrink=0.6, aspect=40, label="share of the true class")
    if ticks:
        size = 9 if classes <= MAX_COUNTED_CLASSES else 7
        axes.set_xticks(range(classes), ticks, size=size, rotation=90)
        axes.set_yticks(range(classes), ticks, size=size)
    for row, column in np.argwhere(counts) if classes <= MAX_COUNTED_CLASSES else ():
        colour = "white" if shares[row, column] > 0.4 else "black"
        count = f"{counts[row, column]:.0f}"
        axes.text(column, row, count, color=colour, ha="center", va="center", size=8)
    return figure
