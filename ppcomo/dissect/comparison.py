"""Several networks on one page: their concepts as bars, and the same images side by side."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ppcomo.dissect.dissection import TEMPLATES, Dissection
from ppcomo.dissect.drawing import Row, Thumbnail, thumbnails_and_maps, unit_rows
from ppcomo.dissect.scoring import Scores
from ppcomo.utils.files import write_whole
from ppcomo.utils.pages import write_page
from ppcomo.utils.pages.charts import chart_style, to_svg
from ppcomo.utils.pages.fonts import legible
from ppcomo.utils.tables import write_csv

log = logging.getLogger(__name__)
CONCEPTS_SHOWN, IMAGES_A_ROW, ROWS_OF_IMAGES = 8, 6, 2
Blocks = list[tuple[str, list[Row]]]
"""Each is a heading, and then the same images in a row for each network."""


def compare(groups: Mapping[str, Sequence[Dissection]], folder: Path, title: str) -> None:
    """The networks of a group have all seen the same images."""
    sections, records = [], []
    for number, (group, results) in enumerate(groups.items(), start=1):
        if scores := [it.scores for it in results if it.scores]:
            bars = concept_bars({it.target.label: it.scores for it in results if it.scores})
            blocks = _concept_blocks(results, scores)
            with write_whole(folder / f"{number}-concepts.svg") as file:
                file.write(bars)
        else:
            bars, blocks = None, _image_blocks(results)
        sections.append((group, results, bars, blocks))
        for summary in map(Dissection.summary, results):
            categories = summary.pop("categories", {})
            records.append({"group": group, **categories, **summary})
    header = list(dict.fromkeys(["group", "network", *(key for it in records for key in it)]))
    write_csv(folder / "comparison.csv", header, [list(map(it.get, header)) for it in records])
    write_page(folder / "index.html", TEMPLATES / "comparison.html", title=title, sections=sections)
    log.info("The comparison is %s", folder / "index.html")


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


def _concept_blocks(results: Sequence[Dissection], scores: Sequence[Scores]) -> Blocks:
    """Each network's best unit for a concept, on images that they all took turns to choose."""
    # Of the concepts that some unit matches best, those with the highest IoU in any network.
    units = sorted((unit for it in scores for unit in it.units), key=lambda unit: -unit.iou)
    concepts = list(dict.fromkeys(unit.concept for unit in units if unit.concept))[:CONCEPTS_SHOWN]
    images = {}
    for concept in concepts:
        tops = [it.top_images[it.best_unit(concept).number] for it in scores]
        images[concept] = list(dict.fromkeys(np.transpose(tops).ravel().tolist()))[:IMAGES_A_ROW]
    blocks: Blocks = [(str(concept), []) for concept in concepts]
    for result, its in zip(results, scores, strict=True):
        shown = [(its.best_unit(concept), images[concept]) for concept in concepts]
        for (_, rows), row in zip(blocks, unit_rows(result.target.open(), its, shown), strict=True):
            rows.append(replace(row, title=result.target.label))
    return blocks


def _image_blocks(results: Sequence[Dissection]) -> Blocks:
    images = results[0].images
    indices = images.spread(ROWS_OF_IMAGES * IMAGES_A_ROW)
    rows = [("the images", [Thumbnail(images, index).plain() for index in indices])]
    for result in results:
        seen = thumbnails_and_maps(result.target.open(), images, indices)
        rows.append((result.target.label, [thumbnail.covered(maps) for thumbnail, maps in seen]))
    return [
        ("", [Row(label, pictures[start : start + IMAGES_A_ROW]) for label, pictures in rows])
        for start in range(0, len(indices), IMAGES_A_ROW)
    ]
