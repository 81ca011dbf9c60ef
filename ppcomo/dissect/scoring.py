"""The IoU of every unit with every concept, and the detectors that follow from it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from ppcomo.dissect.broden import Broden, Concept, Labels
from ppcomo.dissect.feeding import WORKERS
from ppcomo.dissect.probe import Probe
from ppcomo.dissect.thresholds import Thresholds
from ppcomo.utils.prefetch import prefetch_map

DETECTOR_IOU = 0.04
TOP_IMAGES = 5


def active_pixels(heat: np.ndarray, threshold: float, size: tuple[int, ...]) -> np.ndarray:
    """Where a map, upsampled to a height and a width, is strictly above the threshold."""
    # Subtracting first keeps a plateau at the threshold from being rounded over it.
    return cv2.resize(heat - threshold, size[::-1], interpolation=cv2.INTER_LINEAR) > 0


class Overlaps:
    """The three areas of the IoU, summed over images.

    Few units pass their threshold in any one image, and those at few pixels. So the concepts are
    read off the active pixels, and the cost doesn't depend on how many concepts there are.
    """

    def __init__(self, broden: Broden, thresholds: np.ndarray) -> None:
        self._thresholds = thresholds
        self._category = np.array([broden.categories.index(it.category) for it in broden.concepts])
        self._places = len(broden.concepts) + 1
        self._shared = np.zeros((len(thresholds), self._places), np.int64)
        self._concept_areas = np.zeros(self._places, np.int64)
        self._active_areas = np.zeros((len(thresholds), len(broden.categories)), np.int64)

    def add(self, maps: np.ndarray, labels: Labels) -> None:
        areas = self._count(labels.pixels)
        areas[labels.whole] = labels.pixels.shape[1]
        self._concept_areas += areas
        units = np.flatnonzero((maps > self._thresholds[:, None, None]).any(axis=(1, 2)))
        active_areas = np.zeros((len(units), 1), np.int64)
        for row, unit in enumerate(units.tolist()):
            active = np.flatnonzero(active_pixels(maps[unit], self._thresholds[unit], labels.size))
            active_areas[row] = len(active)
            self._shared[unit] += self._count(labels.pixels.take(active, axis=1))
        self._shared[np.ix_(units, labels.whole)] += active_areas
        categories = np.unique(self._category[areas[:-1] > 0])
        self._active_areas[np.ix_(units, categories)] += active_areas

    def iou(self) -> np.ndarray:
        """Units x concepts."""
        shared = self._shared[:, :-1]
        union = self._active_areas[:, self._category] + self._concept_areas[:-1] - shared
        return shared / np.maximum(union, 1)

    def _count(self, places: np.ndarray) -> np.ndarray:
        return np.bincount(places.ravel(), minlength=self._places)


class TopImages:
    """For each unit, the images in which it peaks highest, the first of them first."""

    def __init__(self, units: int) -> None:
        self._peaks = np.full((units, TOP_IMAGES), -np.inf, np.float32)
        self._images = np.zeros((units, TOP_IMAGES), np.intp)
        self._seen = 0

    def add(self, maps: np.ndarray) -> None:
        peaks = maps.max(axis=(1, 2))
        units = np.flatnonzero(peaks > self._peaks[:, -1])
        self._peaks[units, -1], self._images[units, -1] = peaks[units], self._seen
        order = np.argsort(-self._peaks[units], kind="stable")
        for table in (self._peaks, self._images):
            table[units] = table[units[:, None], order]
        self._seen += 1

    def result(self) -> np.ndarray:
        return self._images[:, : self._seen]


@dataclass(frozen=True)
class Unit:
    """A unit with the concept that it matches best, if it meets any."""

    number: int
    concept: Concept | None
    iou: float

    @property
    def is_detector(self) -> bool:
        return self.iou >= DETECTOR_IOU


@dataclass(frozen=True)
class Scores:
    broden: Broden
    thresholds: np.ndarray
    exact: bool
    """Whether the thresholds are the exact quantiles."""
    top_images: np.ndarray
    iou: np.ndarray

    @cached_property
    def units(self) -> list[Unit]:
        """The best first."""
        units = [
            Unit(
                number, self.broden.concepts[row.argmax()] if row.any() else None, row.max().item()
            )
            for number, row in enumerate(self.iou)
        ]
        return sorted(units, key=lambda unit: -unit.iou)

    @cached_property
    def detectors(self) -> dict[Concept, list[Unit]]:
        found: dict[Concept, list[Unit]] = {}
        for unit in self.units:
            if unit.concept and unit.is_detector:
                found.setdefault(unit.concept, []).append(unit)
        return found

    @property
    def detector_count(self) -> int:
        return sum(map(len, self.detectors.values()))

    def best_unit(self, concept: Concept) -> Unit:
        """The unit with the highest IoU for `concept`, though it may match another still better."""
        column = self.iou[:, self.broden.concepts.index(concept)]
        return Unit(column.argmax().item(), concept, column.max().item())

    def concepts_by_category(self) -> dict[str, int]:
        found = [concept.category for concept in self.detectors]
        return {category: found.count(category) for category in self.broden.categories}


def score(probe: Probe, broden: Broden) -> Scores:
    """Runs the network over the set twice, so that no activation has to be stored."""
    images, (height, width) = broden.images, probe.layer.size

    def maps(task: str) -> Iterator[np.ndarray]:
        return probe.maps(images, range(images.count), task)

    return score_maps(
        broden, probe.layer.units, height * width, maps("Thresholds"), maps("Overlaps")
    )


def score_maps(
    broden: Broden,
    units: int,
    positions: int,
    first_pass: Iterable[np.ndarray],
    second_pass: Iterable[np.ndarray],
) -> Scores:
    """Each pass gives the same maps, an image at a time."""
    count = len(broden.entries)
    quantiles, top = Thresholds(units, count * positions), TopImages(units)
    for maps in first_pass:
        quantiles.add(maps)
        top.add(maps)
    overlaps = Overlaps(broden, thresholds := quantiles.result())
    labels = prefetch_map(broden.labels, range(count), WORKERS)
    for maps, its_labels in zip(second_pass, labels, strict=True):
        overlaps.add(maps, its_labels)
    return Scores(broden, thresholds, quantiles.exact, top.result(), overlaps.iou())
