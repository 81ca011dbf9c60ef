"""A section's plots, after the paper's Figs. 1b, 5 and 8."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import mean
from typing import NamedTuple

from matplotlib import ticker
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.transforms import Bbox

from ppcomo.experiments.report.sections import CONFIDENCE, Row, Section
from ppcomo.utils.pages.charts import chart_style, to_svg
from ppcomo.utils.pages.fonts import legible

WIDTH = 9
CAPTIONS = {
    "size": "Accuracy against parameters (Fig. 1b).",
    "variants": "The variants of each network (Fig. 8). Small dots are single seeds.",
    "accuracy": "Training and test accuracy, averaged over seeds (Fig. 5).",
    "loss": "Training and test loss.",
}
FIXED_COLOURS = {"plain": "#555555", "COMO": "#d55e00"}
OTHER_COLOURS = (
    *("#0072b2", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#882255"),
    *("#999933", "#332288", "#44aa99"),
)
_LABEL_PLACES = [(x, y) for y in (0, 9, -9, 18, -18, 28, -28) for x in (9, -9)]


class Plot(NamedTuple):
    name: str
    caption: str
    svg: bytes


def plots_of(section: Section) -> list[Plot]:
    variants = dict.fromkeys(row.variant for row in section.rows)
    others = [variant for variant in variants if variant not in FIXED_COLOURS]
    colours = FIXED_COLOURS | dict(zip(others, itertools.cycle(OTHER_COLOURS)))
    with chart_style([*section.by_network(), *variants, section.baseline]):
        figures = {
            "size": _size(section, colours),
            "variants": _variants(section, colours),
            "accuracy": _curves(section, colours, "top1", "top-1 (%)", 100),
            "loss": _curves(section, colours, "loss", "loss", 1),
        }
        return [Plot(name, CAPTIONS[name], to_svg(it)) for name, it in figures.items() if it]


def _legend(figure: Figure, rows: Sequence[Row], colours: dict[str, str], *more: Line2D) -> None:
    shown = {legible(row.variant): colours[row.variant] for row in rows}
    keys = [Line2D([], [], color=shown[it], marker="o", ls="", label=it) for it in shown]
    for columns in (4, 3, 2, 1):  # As many as fit.
        figure.legends.clear()
        legend = figure.legend(handles=[*keys, *more], loc="outside lower center", ncols=columns)
        if legend.get_window_extent(FigureCanvasAgg(figure).get_renderer()).x0 >= 0:
            return


def _plain_ticks(axis: Axis) -> None:
    """Ordinary numbers on a logarithmic axis, however short it is."""
    low, high = axis.get_view_interval()
    subs = (1,) if high > 300 * low else (1, 2, 5) if high > 30 * low else (1, 2, 3, 5, 7)
    steps = ticker.LogLocator(subs=subs) if high > 4 * low else ticker.MaxNLocator(6)
    axis.set(major_locator=steps, major_formatter="{x:g}", minor_locator=ticker.NullLocator())


def _size(section: Section, colours: dict[str, str]) -> Figure | None:
    points = [(row, row.cost.parameters / 1e6, row.top1.mean) for row in section.rows if row.cost]
    if len(points) < 2:
        return None
    figure = Figure((WIDTH, 6 if len(points) > 12 else 4), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="parameters (millions)", ylabel="top-1 (%)")
    anchors: dict[str, tuple[float, float]] = {}
    for row, x, y in points:
        start, colour = anchors.setdefault(row.network, (x, y)), colours[row.variant]
        axes.plot([start[0], x], [start[1], y], color="#cccccc", lw=0.8, zorder=1)
        axes.errorbar(x, y, row.top1.deviation, fmt="o", color=colour, lw=1)
        if section.comparable and row.published:
            axes.plot(x, row.published, "x", color=colour, ms=4, alpha=0.6)
    axes.margins(0.12, 0.06)
    if math.isclose(*axes.get_xlim()):  # All have one size, and the range is a rounding error.
        axes.set_xlim(points[0][1] / 1.5, points[0][1] * 1.5)
    _plain_ticks(axes.xaxis)
    beside_paper = section.comparable and any(row.published for row in section.rows)
    paper = [Line2D([], [], color="black", marker="x", ls="", label="paper")] * beside_paper
    _legend(figure, section.rows, colours, *paper)
    _label_points(figure, anchors, [(x, y) for _, x, y in points])
    return figure


def _label_points(
    figure: Figure, labels: dict[str, tuple[float, float]], points: list[tuple[float, float]]
) -> None:
    """Put each label at the first place beside its point where it covers nothing."""
    [axes], renderer = figure.axes, FigureCanvasAgg(figure).get_renderer()
    figure.draw_without_rendering()
    figure.set_layout_engine("none")  # Or the labels would move the points.
    taken = [Bbox([place - 5, place + 5]) for place in axes.transData.transform(points)]
    for text, point in zip(map(legible, labels), labels.values(), strict=True):
        label = axes.annotate(text, point, (0, 0), textcoords="offset points", va="center", size=8)
        for x, y in [*_LABEL_PLACES, _LABEL_PLACES[0]]:
            label.set(position=(x, y), horizontalalignment="left" if x > 0 else "right")
            box = label.get_window_extent(renderer).expanded(1.1, 1)
            if not box.count_overlaps(taken) and box.x0 > axes.bbox.x0:
                break
        taken.append(box)
        if y:
            line = {"arrowstyle": "-", "lw": 0.5, "shrinkA": 0}
            axes.annotate("", point, (x, y), textcoords="offset points", arrowprops=line)


def _variants(section: Section, colours: dict[str, str]) -> Figure | None:
    groups = [rows for rows in section.by_network().values() if len(rows) > 1]
    if not groups:
        return None
    placed = [(gap / 2, row) for gap, rows in enumerate(groups) for row in rows]
    heights = [index + gap for index, (gap, _) in enumerate(placed)]
    figure = Figure((WIDTH, 1 + 0.25 * heights[-1]), layout="constrained")
    accuracy, gain = figure.subplots(1, 2, sharey=True)
    for height, (_, row) in zip(heights, placed, strict=True):
        colour = colours[row.variant]
        for axes, sample in [(accuracy, row.top1), (gain, row.gain)]:
            if sample:
                axes.plot(sample.values, [height] * len(sample.values), ".", c=colour, alpha=0.5)
                axes.plot(sample.mean, height, "o", color=colour)
        if row.gain and (interval := row.gain.interval):
            gain.plot(interval, [height, height], color=colour, lw=1)
    accuracy.set_yticks(heights, [legible(f"{row.network}: {row.variant}") for _, row in placed])
    accuracy.set(xlabel="top-1 (%)", ylim=(heights[-1] + 0.7, -0.7))
    baseline = legible(section.baseline)
    gain.set_xlabel(f"gain on {baseline}\npoints, with the {CONFIDENCE:.0%} interval")
    gain.axvline(0, color="black", lw=0.8)
    return figure


def _curves(
    section: Section, colours: dict[str, str], key: str, label: str, scale: float
) -> Figure:
    networks = section.by_network()
    columns = min(len(networks), 2 if len(networks) <= 4 else 4)
    lines = math.ceil(len(networks) / columns)
    figure = Figure((WIDTH, 0.6 + lines * (3.2 if columns <= 2 else 2)), layout="constrained")
    for index, (network, rows) in enumerate(networks.items()):
        axes = figure.add_subplot(lines, columns, index + 1, title=legible(network))
        axes.set_xlabel("epoch" if index >= len(networks) - columns else "")
        axes.set_ylabel("" if index % columns else label)
        axes.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True, min_n_ticks=1))
        for row, (split, style) in itertools.product(rows, [("train", "--"), ("eval", "-")]):
            curve = _mean_curve(row, f"{split}_{key}")
            values = [scale * value for value in curve.values()]
            dots = "." if len(curve) < 4 else ""
            axes.plot(list(curve), values, style, marker=dots, c=colours[row.variant], lw=1.2)
        if key == "loss":  # The first epochs' test loss can be many times the rest.
            axes.set_yscale("log")
            _plain_ticks(axes.yaxis)
    styles = {"training": "--", "test": "-"}
    splits = [Line2D([], [], color="black", ls=style, label=it) for it, style in styles.items()]
    _legend(figure, section.rows, colours, *splits)
    return figure


def _mean_curve(row: Row, key: str) -> dict[int, float]:
    by_epoch = defaultdict(list)
    for line in (line for run in row.runs.values() for line in run.metrics):
        if line.get(key) is not None:
            by_epoch[line["epoch"]].append(line[key])
    return {epoch: mean(values) for epoch, values in sorted(by_epoch.items())}
