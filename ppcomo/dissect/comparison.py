"""Several networks on one page: their concepts as bars, and the same images side by side."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ppcomo.dissect import drawing, galleries
from ppcomo.dissect.broden import Concept
from ppcomo.dissect.findings import TEMPLATES, Findings
from ppcomo.dissect.galleries import Picture, Strip
from ppcomo.dissect.scoring import Scores, Unit
from ppcomo.utils.files import write_whole
from ppcomo.utils.pages import write_page
from ppcomo.utils.pages.charts import chart_style, to_svg
from ppcomo.utils.pages.fonts import legible
from ppcomo.utils.tables import write_csv

log = logging.getLogger(__name__)
CONCEPTS_SHOWN, IMAGES_A_ROW, ROWS_OF_IMAGES = 8, 6, 2


@dataclass(frozen=True)
class Section:
    title: str
    findings: Sequence[Findings]
    bars: bytes | None
    blocks: list[tuple[str, list[Strip]]]
    """A heading, and then the same images in a strip for each network."""


def compare(groups: Mapping[str, Sequence[Findings]], folder: Path, title: str) -> None:
    """The networks of a group have all seen the same images."""
    sections = [_section(name, findings) for name, findings in groups.items()]
    records = []
    for number, section in enumerate(sections, start=1):
        if section.bars:
            with write_whole(folder / f"{number}-concepts.svg") as file:
                file.write(section.bars)
        for summary in map(Findings.summary, section.findings):
            categories = summary.pop("categories", {})
            records.append({"group": section.title, **categories, **summary})
    header = list(dict.fromkeys(["group", "network", *(key for it in records for key in it)]))
    write_csv(folder / "comparison.csv", header, [list(map(it.get, header)) for it in records])
    write_page(folder / "index.html", TEMPLATES / "comparison.html", title=title, sections=sections)
    log.info("The comparison is %s", folder / "index.html")


def _section(title: str, findings: Sequence[Findings]) -> Section:
    if scores := [it.scores for it in findings if it.scores]:
        bars = concept_bars({it.subject.label: it.scores for it in findings if it.scores})
        return Section(title, findings, bars, _concept_blocks(findings, scores))
    return Section(title, findings, None, _image_blocks(findings))


def concept_bars(networks: Mapping[str, Scores]) -> bytes:
    counts = [scores.concepts_by_category() for scores in networks.values()]
    with chart_style([*networks, *counts[0]]):
        figure = Figure((9, 3.6), layout="constrained")
        axes = figure.add_subplot(ylabel="distinct concepts detected")
        names, width = [*counts[0], "all"], 0.8 / len(counts)
        for place, (label, found) in enumerate(zip(networks, counts, strict=True)):
            middles = np.arange(len(names)) - 0.4 + (place + 0.5) * width
            heights = [*found.values(), sum(found.values())]
            axes.bar_label(axes.bar(middles, heights, width, label=legible(label)), size=8)
        axes.set_xticks(range(len(names)), list(map(legible, names)))
        axes.set_ylim(0, 1.1 * max(1, *(sum(found.values()) for found in counts)))
        axes.yaxis.set_major_locator(MaxNLocator(integer=True))
        axes.xaxis.grid(False)
        figure.legend(loc="outside lower center", ncols=4)
        return to_svg(figure)


def _concept_blocks(
    findings: Sequence[Findings], scores: Sequence[Scores]
) -> list[tuple[str, list[Strip]]]:
    """Each network's best unit for a concept, on images that they all took turns to choose."""
    chosen: dict[Concept, tuple[list[Unit], list[int]]] = {}
    for concept in _best_concepts(scores):
        units = [it.best_unit(concept) for it in scores]
        tops = [it.top_images[unit.number] for it, unit in zip(scores, units, strict=True)]
        in_turns = list(dict.fromkeys(np.transpose(tops).ravel().tolist()))
        chosen[concept] = units, in_turns[:IMAGES_A_ROW]
    strips: dict[Concept, list[Strip]] = {concept: [] for concept in chosen}
    for place, one in enumerate(findings):
        shown = [(units[place], indices) for units, indices in chosen.values()]
        drawn = galleries.unit_strips(one.subject.open(), scores[place], shown)
        for concept, strip in zip(chosen, drawn, strict=True):
            strips[concept].append(replace(strip, title=one.subject.label))
    return [(f"{concept.name} ({concept.category})", its) for concept, its in strips.items()]


def _best_concepts(scores: Sequence[Scores]) -> list[Concept]:
    """Of those that some unit matches best, the ones with the highest IoU in any network."""
    units = sorted((unit for it in scores for unit in it.units), key=lambda unit: -unit.iou)
    return list(dict.fromkeys(unit.concept for unit in units if unit.concept))[:CONCEPTS_SHOWN]


def _image_blocks(findings: Sequence[Findings]) -> list[tuple[str, list[Strip]]]:
    images = findings[0].images
    indices = images.spread(ROWS_OF_IMAGES * IMAGES_A_ROW)
    plain = [
        Picture(drawing.to_jpeg(drawing.thumbnail(images.read(index))), images.caption(index))
        for index in indices
    ]
    rows = [("the images", plain)]
    for one in findings:
        pictures = galleries.layer_pictures(one.subject.open(), images, indices)
        rows.append((one.subject.label, pictures))
    return [
        ("", [Strip(label, pictures[start : start + IMAGES_A_ROW]) for label, pictures in rows])
        for start in range(0, len(indices), IMAGES_A_ROW)
    ]
