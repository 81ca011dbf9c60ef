"""Dissecting one network, and the files that say what was found."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from ppcomo.dissect import galleries
from ppcomo.dissect.broden import Broden
from ppcomo.dissect.drawing import SPLIT_COLOURS
from ppcomo.dissect.feeding import Images
from ppcomo.dissect.probe import Layer, Probe
from ppcomo.dissect.scoring import Scores, score
from ppcomo.dissect.splits import Wins, count_wins
from ppcomo.dissect.subject import Subject
from ppcomo.utils.pages import write_page
from ppcomo.utils.tables import write_csv

log = logging.getLogger(__name__)
TEMPLATES = Path(__file__).with_name("templates")
SHOWN = 48
"""The units, or the images, on a page."""
COUNTED_IMAGES = 2000
"""The most that the splits' wins and the covered share are counted on."""


@dataclass(frozen=True)
class Findings:
    subject: Subject
    layer: Layer
    preparation: str
    images: Images
    scores: Scores | None
    """With a concept set."""
    covered: float | None
    """Without one: the mean share of an image that the layer's activation covers."""
    wins: dict[str, Wins]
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
            "network": self.subject.label,
            "layer": self.layer.name,
            "units": self.layer.units,
            "images": self.images.count,
            **found,
            "folder": str(self.folder),
        }


def dissect(
    subjects: Sequence[Subject], source: Broden | Images, shown: int = SHOWN
) -> list[Findings]:
    """Write each network's tables and page. Without concepts, the page has activation maps."""
    images = source.images if isinstance(source, Broden) else source
    for subject in subjects[1:]:  # A mistake in the last shouldn't wait for the others' work.
        _begin(subject, images)
    return [_dissect(subject, source, images, shown) for subject in subjects]


def _begin(subject: Subject, images: Images) -> tuple[Probe, Path]:
    probe = subject.open()
    return probe, subject.make_folder(probe.layer.name, images.name)


def _dissect(subject: Subject, source: Broden | Images, images: Images, shown: int) -> Findings:
    probe, folder = _begin(subject, images)
    layer, preparation = probe.layer, probe.feeder.describe()
    log.info("Dissecting %s of %s with %s", layer.name, subject.label, probe.backend.describe())
    log.info("%d images, %s", images.count, preparation)
    counted, scores, covered = images.spread(COUNTED_IMAGES), None, None
    if isinstance(source, Broden):
        scores = score(probe, source)
        _write_scores(scores, folder)
        units = galleries.best_units(scores, shown)
        tops = [(unit, scores.top_images[unit.number].tolist()) for unit in units]
        strips = galleries.unit_strips(probe, scores, tops)
    else:
        covered = fmean(map(galleries.covered_share, probe.maps(images, counted, "Maps")))
        strips = galleries.image_strips(probe, images, images.spread(shown))
    if wins := count_wins(probe, images, counted):
        _write_wins(wins, folder)
    findings = Findings(subject, layer, preparation, images, scores, covered, wins, folder)
    write_page(
        folder / "index.html",
        TEMPLATES / ("units.html" if scores else "images.html"),
        title=f"{subject.label}, {layer.name}, on {images.name}",
        findings=findings,
        strips=strips,
        winners=galleries.winner_strips(probe, images, wins),
        split_colours=SPLIT_COLOURS,
    )
    log.info("The page is %s", folder / "index.html")
    return findings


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


def _write_wins(wins: dict[str, Wins], folder: Path) -> None:
    rows = (
        [name, channel, split, count, count / sum(counts)]
        for name, table in wins.items()
        for channel, counts in enumerate(table.counts.tolist())
        for split, count in enumerate(counts)
    )
    write_csv(folder / "splits.csv", ["layer", "channel", "split", "wins", "share"], rows)
