"""The IoU of every unit with every concept, and the detectors that follow from it."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from ppcomo.dissect.broden import Broden, Concept
from ppcomo.dissect.images import WORKERS
from ppcomo.dissect.thresholds import Thresholds
from ppcomo.utils.prefetch import prefetch_map

DETECTOR_IOU = 0.04
TOP_IMAGES = 5


def active_pixels(heat: np.ndarray, threshold: float, size: tuple[int, ...]) -> np.ndarray:
    """Where a map, upsampled to a height and a width, is strictly above the threshold."""
    # Subtracting first keeps a plateau at the threshold from being rounded over it.
    return cv2.resize(heat - threshold, size[::-1], interpolation=cv2.INTER_LINEAR) > 0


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
    """For each unit, the images in which it peaks highest."""
    iou: np.ndarray

    @cached_property
    def units(self) -> list[Unit]:
        """The best first."""
        concepts = self.broden.concepts
        units = [
            Unit(number, concepts[row.argmax()] if row.any() else None, row.max().item())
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

    def best_units(self, count: int) -> list[Unit]:
        """Up to half are each the best of a concept, or a large one would fill the page alone."""
        leaders = {unit.concept: unit for unit in reversed(self.units) if unit.concept}
        first = [unit for unit in self.units if unit in leaders.values()][: (count + 1) // 2]
        chosen = set(list(dict.fromkeys([*first, *self.units]))[:count])
        return [unit for unit in self.units if unit in chosen]

    def concepts_by_category(self) -> dict[str, int]:
        found = [concept.category for concept in self.detectors]
        return {category: found.count(category) for category in self.broden.categories}


def score_maps(
    broden: Broden,
    units: int,
    positions: int,
    first_pass: Iterable[np.ndarray],
    second_pass: Iterable[np.ndarray],
) -> Scores:
    """Each pass gives the same maps, an image at a time, so that none has to be stored."""
    count = len(broden.entries)
    quantiles = Thresholds(units, count * positions)
    top_peaks = np.full((units, TOP_IMAGES), -np.inf, np.float32)
    top_images = np.zeros((units, TOP_IMAGES), np.intp)
    for index, maps in enumerate(first_pass):
        quantiles.add(maps)
        # Where it peaks higher, the image replaces a unit's last. Among equals the first leads.
        peaks = maps.max(axis=(1, 2))
        rows = np.flatnonzero(peaks > top_peaks[:, -1])
        top_peaks[rows, -1], top_images[rows, -1] = peaks[rows], index
        order = rows[:, None], np.argsort(-top_peaks[rows], kind="stable")
        top_peaks[rows], top_images[rows] = top_peaks[order], top_images[order]
    iou = _iou(broden, thresholds := quantiles.result(), second_pass)
    return Scores(broden, thresholds, quantiles.exact, top_images[:, :count], iou)


def _iou(broden: Broden, thresholds: np.ndarray, all_maps: Iterable[np.ndarray]) -> np.ndarray:
    """Units x concepts, from three areas that are each summed over the images.

    Few units pass their threshold in any one image, and those at few pixels. So the concepts are
    read off the active pixels, and the cost doesn't depend on how many concepts there are.
    """
    category = np.array([broden.categories.index(it.category) for it in broden.concepts])
    places = len(broden.concepts) + 1  # The last is for pixels with no concept.
    overlaps = np.zeros((len(thresholds), places), np.int64)
    concept_areas = np.zeros(places, np.int64)
    active_areas = np.zeros((len(thresholds), len(broden.categories)), np.int64)
    all_labels = prefetch_map(broden.labels, range(len(broden.entries)), WORKERS)
    for maps, labels in zip(all_maps, all_labels, strict=True):
        areas = np.bincount(labels.pixels.ravel(), minlength=places)
        areas[labels.whole] = labels.pixels.shape[1]
        concept_areas += areas
        units = np.flatnonzero((maps > thresholds[:, None, None]).any(axis=(1, 2)))
        sizes = np.zeros((len(units), 1), np.int64)
        for row, unit in enumerate(units.tolist()):
            active = np.flatnonzero(active_pixels(maps[unit], thresholds[unit], labels.size))
            sizes[row] = len(active)
            overlaps[unit] += np.bincount(labels.pixels.take(active, 1).ravel(), minlength=places)
        overlaps[np.ix_(units, labels.whole)] += sizes
        active_areas[np.ix_(units, np.unique(category[areas[:-1] > 0]))] += sizes
    union = active_areas[:, category] + concept_areas[:-1] - overlaps[:, :-1]
    return overlaps[:, :-1] / np.maximum(union, 1)
