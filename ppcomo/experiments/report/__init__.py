"""Tables and plots from finished runs: Markdown, CSV and one self-contained page."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

from ppcomo.experiments.naming import PLAIN, architecture
from ppcomo.experiments.report import cells
from ppcomo.experiments.report.plots import plots_of
from ppcomo.experiments.report.sections import Section, sections_of
from ppcomo.experiments.runs import Run
from ppcomo.utils.errors import UserError, suggest
from ppcomo.utils.files import write_text, write_whole
from ppcomo.utils.pages import write_page
from ppcomo.utils.tables import markdown_table, write_csv

log = logging.getLogger(__name__)


def write_report(runs: Sequence[Run], folder: Path, title: str, baseline: str = PLAIN) -> str:
    """Write report.md, results.csv, report.html and plots/. Returns the tables as Markdown."""
    runs = _scored(runs)
    if baseline not in (variants := [PLAIN, *(architecture(run.config) for run in runs)]):
        raise UserError(f"no run is of the variant {baseline}. {suggest(baseline, variants)}")
    sections = [(section, plots_of(section)) for section in sections_of(runs, baseline)]
    (folder / "plots").mkdir(parents=True, exist_ok=True)
    blocks = [f"# {_escaped(title)}", cells.LEGEND]
    for number, (section, plots) in enumerate(sections, start=1):
        blocks.append(_markdown(section))
        for plot in plots:
            name = f"plots/{number}-{plot.name}.svg"
            with write_whole(folder / name) as file:
                file.write(plot.svg)
            blocks.append(f"![{plot.caption}]({name})")
    write_text(folder / "report.md", "\n\n".join(blocks) + "\n")

    records = [cells.record(section, row) for section, _ in sections for row in section.rows]
    write_csv(folder / "results.csv", list(records[0]), [list(it.values()) for it in records])

    template = Path(__file__).with_name("page.html")
    write_page(folder / "report.html", template, title=title, sections=sections, tables=cells)
    log.info("The report is in %s, beside report.md and results.csv", folder / "report.html")
    return "\n\n".join(_markdown(section) for section, _ in sections)


def _scored(runs: Sequence[Run]) -> list[Run]:
    scored = []
    for run in runs:
        if not run.finished:
            done, epochs = len(run.metrics), run.config.Global.epochs
            log.warning("Leaving out %s: it has done %d of %d epochs", run.folder, done, epochs)
        elif run.metrics[-1].get("eval_top1") is None:
            log.warning("Leaving out %s: its last epoch was not evaluated", run.folder)
        elif run.scored_its_training_images:
            log.warning("Leaving out %s: it was trained on its held-out images", run.folder)
        else:
            scored.append(run)
    if not scored:
        raise UserError("nothing to report: none of these runs is finished and evaluated")
    return scored


def _markdown(section: Section) -> str:
    rows = [[_escaped(cell) for cell in cells.cells(row)] for row in section.rows]
    table = markdown_table(cells.header(section), rows, left=2)
    notes = " ".join(map(_escaped, cells.notes(section)))
    return "\n\n".join(filter(None, [f"## {_escaped(section.title)}", notes, table]))


def _escaped(text: str) -> str:
    """Text that Markdown shows as it is. An underscore inside a word needs nothing."""
    return re.sub(r"[\\`*<&$]|\](?=\()|(?<!\w)_", r"\\\g<0>", " ".join(text.split()))
