"""Dissecting one network, and the files that say what was found."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from ppcomo.dissect import drawing
from ppcomo.dissect.broden import Broden
from ppcomo.dissect.images import Images
from ppcomo.dissect.probe import Layer, Target
from ppcomo.dissect.scoring import Scores, score_maps
from ppcomo.dissect.splits import WinCounts, count_wins
from ppcomo.utils.pages import write_page
from ppcomo.utils.tables import write_csv

log = logging.getLogger(__name__)
TEMPLATES = Path(__file__).with_name("templates")
SHOWN = 48
"""The units, or the images, on a page."""
COUNTED_IMAGES = 2000
"""The most that the splits' wins and the covered share are counted on."""


@dataclass(frozen=True)
class Dissection:
    target: Target
    layer: Layer
    preprocessing: str
    images: Images
    scores: Scores | None
    """With a concept set."""
    covered: float | None
    """Without one: the mean share of an image that the layer's activation covers."""
    wins: dict[str, WinCounts]
    folder: Path

    @property
    def counted_images(self) -> int:
        return min(self.images.count, COUNTED_IMAGES)

    def summary(self) -> dict[str, Any]:
        found: dict[str, Any] = {"covered": self.covered}
        if self.scores:
            found = {
                "detectors": self.scores.detector_count,
                "concepts": len(self.scores.detectors),
                "categories": self.scores.concepts_by_category(),
            }
        return {
            "network": self.target.label,
            "layer": self.layer.name,
            "units": self.layer.units,
            "images": self.images.count,
            **found,
            "folder": str(self.folder),
        }


def dissect(
    targets: Sequence[Target], source: Broden | Images, shown: int = SHOWN
) -> list[Dissection]:
    """Write each network's tables and page. Without concepts, the page has activation maps."""
    images = source.images if isinstance(source, Broden) else source
    for target in targets[1:]:  # A mistake in the last shouldn't wait for the others' work.
        target.make_folder(target.open().layer.name, images.name)
    return [_dissect(target, source, images, shown) for target in targets]


def _dissect(target: Target, source: Broden | Images, images: Images, shown: int) -> Dissection:
    probe = target.open()
    layer, preprocessing = probe.layer, probe.describe_preprocessing()
    folder = target.make_folder(layer.name, images.name)
    log.info("Dissecting %s of %s with %s", layer.name, target.label, probe.backend.describe())
    log.info("%d images, %s", images.count, preprocessing)
    counted, scores, covered = images.spread(COUNTED_IMAGES), None, None
    if isinstance(source, Broden):
        passes = [probe.maps(images, range(images.count), it) for it in ("Thresholds", "Overlaps")]
        scores = score_maps(source, layer.units, math.prod(layer.size), *passes)
        _write_scores(scores, folder)
        tops = [(it, scores.top_images[it.number].tolist()) for it in scores.best_units(shown)]
        rows = drawing.unit_rows(probe, scores, tops)
    else:
        covered = fmean(map(drawing.covered_share, probe.maps(images, counted, "Maps")))
        seen = drawing.thumbnails_and_maps(probe, images, images.spread(shown))
        rows = [drawing.image_row(thumbnail, maps) for thumbnail, maps in seen]
    if wins := count_wins(probe, images, counted):
        _write_wins(wins, folder)
    result = Dissection(target, layer, preprocessing, images, scores, covered, wins, folder)
    write_page(
        folder / "index.html",
        TEMPLATES / ("units.html" if scores else "images.html"),
        title=f"{target.label}, {layer.name}, on {images.name}",
        result=result,
        rows=rows,
        winners=drawing.winner_rows(probe, images, wins),
        split_colours=drawing.SPLIT_COLOURS,
    )
    log.info("The page is %s", folder / "index.html")
    return result


def _write_scores(scores: Scores, folder: Path) -> None:
    header = ["unit", "concept", "category", "label", "iou", "detector", "threshold", "top_images"]
    rows = []
    for unit in sorted(scores.units, key=lambda unit: unit.number):
        it = unit.concept
        concept = [it.name, it.category, it.number] if it else [None] * 3
        top = ";".join(map(scores.broden.images.caption, scores.top_images[unit.number]))
        threshold = scores.thresholds[unit.number]
        rows.append([unit.number, *concept, unit.iou, int(unit.is_detector), threshold, top])
    write_csv(folder / "units.csv", header, rows)
    names = [f"{concept.name} ({concept.number})" for concept in scores.broden.concepts]
    table = ([unit, *row.tolist()] for unit, row in enumerate(scores.iou.round(8)))
    write_csv(folder / "iou.csv", ["unit", *names], table)


def _write_wins(wins: dict[str, WinCounts], folder: Path) -> None:
    rows = (
        [name, channel, split, count, count / sum(counts)]
        for name, table in wins.items()
        for channel, counts in enumerate(table.counts.tolist())
        for split, count in enumerate(counts)
    )
    write_csv(folder / "splits.csv", ["layer", "channel", "split", "wins", "share"], rows)
