"""Tables as Markdown, for the terminal too, and as CSV in which users' text stays text."""

import csv
import io
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path

from ppcomo.utils.files import write_text

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe. None is empty."""
    text = io.StringIO()
    csv.writer(text).writerows(map(_inert, row) for row in chain([header], rows))
    content = text.getvalue()
    # Excel takes a file for UTF-8 only by this mark. ASCII needs none, and scripts trip over it.
    write_text(path, content if content.isascii() else f"\N{BYTE ORDER MARK}{content}")


def _inert(cell: object) -> object:
    is_formula = isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_STARTS)
    return f"'{cell}" if is_formula else cell


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[object]], left: int = 1) -> str:
    """The first `left` columns are set to the left, the others to the right."""
    lines = [[str(cell).replace("|", r"\|") for cell in row] for row in [header, *rows]]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * (w - 1) + ("-" if i < left else ":") for i, w in enumerate(widths)])

    def pad(index: int, cell: str) -> str:
        return cell.ljust(widths[index]) if index < left else cell.rjust(widths[index])

    return "\n".join(f"| {' | '.join(map(pad, range(len(line)), line))} |" for line in lines)
