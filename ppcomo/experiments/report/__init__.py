"""Tables and plots from finished runs: Markdown, CSV and one self-contained page."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

from ppcomo.experiments.report.plots import plots_of
from ppcomo.experiments.report.sections import CONFIDENCE, Row, Section, sections_of
from ppcomo.experiments.runs import Run
from ppcomo.experiments.variants import PLAIN, baselines
from ppcomo.utils.errors import UserError, suggest
from ppcomo.utils.files import write_text
from ppcomo.utils.pages import write_page
from ppcomo.utils.tables import markdown_table, write_csv

log = logging.getLogger(__name__)
LEGEND = (
    "Top-1 is the last epoch's accuracy on the evaluation data: the mean ± the standard deviation "
    "over seeds. Gain is the difference from the variant that its heading names, trained the same "
    f"way on the same seeds; its {CONFIDENCE:.0%} interval is Student's and needs two seeds. "
    "GFLOPs are twice the multiply-adds for one image. Images/s is the median over training epochs."
)


def write_report(runs: Sequence[Run], folder: Path, title: str, baseline: str = PLAIN) -> str:
    """Write report.md, results.csv, report.html and plots/. Returns the tables as Markdown."""
    if not (runs := list(filter(_is_scored, runs))):
        raise UserError("nothing to report: none of these runs is finished and evaluated")
    sections = sections_of(runs, baseline)
    names = baselines(run.config for run in runs) + [row.name for it in sections for row in it.rows]
    if baseline not in names:
        raise UserError(f"no run is of the variant {baseline}. {suggest(baseline, names)}")
    plots = {section: plots_of(section) for section in sections}
    (folder / "plots").mkdir(parents=True, exist_ok=True)
    blocks = [f"# {_escaped(title)}", LEGEND]
    for number, section in enumerate(plots, start=1):
        blocks.append(_markdown(section))
        for plot in plots[section]:
            write_text(folder / (name := f"plots/{number}-{plot.name}.svg"), plot.svg.decode())
            blocks.append(f"![{plot.caption}]({name})")
    write_text(folder / "report.md", "\n\n".join(blocks) + "\n")

    records = [_record(section, row) for section in plots for row in section.rows]
    write_csv(folder / "results.csv", list(records[0]), [list(it.values()) for it in records])

    page, template = folder / "report.html", Path(__file__).with_name("page.html")
    write_page(page, template, title=title, sections=plots.items(), legend=LEGEND, cells=_cells)
    log.info("The report is in %s, beside report.md and results.csv", page)
    return "\n\n".join(map(_markdown, plots))


def _is_scored(run: Run) -> bool:
    if not run.finished:
        reason = f"it has done {len(run.metrics)} of {run.config.Global.epochs} epochs"
    elif run.metrics[-1].get("eval_top1") is None:
        reason = "its last epoch was not evaluated"
    elif run.scored_its_training_images:
        reason = "it was trained on its held-out images"
    else:
        return True
    log.warning("Leaving out %s: %s", run.folder, reason)
    return False


def _cells(section: Section, row: Row) -> dict[str, str]:
    """A line of the table, rounded for reading, by its column's heading."""
    top1, gain, cost = row.top1, row.gain, row.cost
    pairs = f" ({len(gain.values)} paired)" if gain and len(gain.values) < len(row.runs) else ""
    interval = " to ".join(map(_signed, (gain and gain.interval) or ()))
    paper = "paper (%)" if section.comparable else "paper (not comparable)"
    return {
        "network": row.network,
        "variant": row.variant,
        "seeds": f"{len(row.runs)}{pairs}",
        "top-1 (%)": f"{top1.mean:.2f}" + (f" ± {top1.deviation:.2f}" if top1.interval else ""),
        f"gain on {section.baseline}": _signed(gain.mean) if gain else "-",
        f"{CONFIDENCE:.0%} interval": interval or "-",
        paper: f"{row.published:.2f}" if row.published else "-",
        "parameters": f"{cost.parameters:,}" if cost else "-",
        "GFLOPs": f"{cost.flops / 1e9:.{3 if cost.flops >= 1e8 else 4}f}" if cost else "-",
        "images/s": f"{row.images_per_second:,.0f}",
    }


def _signed(points: float) -> str:
    return f"{points:+.2f}".replace("-0.00", "+0.00")


def _record(section: Section, row: Row) -> dict[str, object]:
    """A line of results.csv."""
    gain, cost = row.gain, row.cost
    low, high = (gain and gain.interval) or (None, None)
    fields = {
        "dataset": section.title,
        "network": row.network,
        "variant": row.variant,
        "model": row.config.Arch.name,
        "seeds": len(row.runs),
        "top1": row.top1.mean,
        "top1_deviation": row.top1.deviation,
        "paired_seeds": len(gain.values) if gain else 0,
        "gain": gain and gain.mean,
        "gain_low": low,
        "gain_high": high,
        "paper_top1": row.published,
        "comparable": section.comparable,
        "parameters": cost and cost.parameters,
        "gflops": cost and cost.flops / 1e9,
        "images_per_second": row.images_per_second,
        "settings": "; ".join([*section.departures, *section.distinctions]),
        "runs": "; ".join(str(run.folder) for run in row.runs.values()),
    }
    return {key: round(it, 6) if isinstance(it, float) else it for key, it in fields.items()}


def _markdown(section: Section) -> str:
    lines = [_cells(section, row) for row in section.rows]
    table = markdown_table(list(lines[0]), [list(map(_escaped, it.values())) for it in lines], 2)
    notes = " ".join(map(_escaped, section.notes))
    return "\n\n".join(filter(None, [f"## {_escaped(section.title)}", notes, table]))


def _escaped(text: str) -> str:
    """Text that Markdown shows as it is. An underscore inside a word needs nothing."""
    return re.sub(r"[\\`*<&$]|\](?=\()|(?<!\w)_", r"\\\g<0>", " ".join(text.split()))
