"""CSV files with a header, as spreadsheets and people save them."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ppcomo.utils.errors import UserError
from ppcomo.utils.files import read_text

LISTED_PROBLEMS = 20
_WHOLE = re.compile(r"([0-9]{1,9})(?:[.,]00?)?")  # 1.000 could be a thousand.


def whole_number(text: str) -> int | None:
    return int(match[1]) if (match := _WHOLE.fullmatch(text)) else None


class Problems:
    """Gathers what is wrong in a file, so that the user can mend several lines at once."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._found: list[str] = []

    def add(self, line: int, problem: object) -> None:
        self._found.append(f"{self.path}, line {line}: {problem}")
        if len(self._found) == LISTED_PROBLEMS:
            self._found.append("(the rest was not checked)")
            self.refuse_if_any()

    def refuse_if_any(self) -> None:
        if self._found:
            raise UserError("\n".join(self._found))


@dataclass(frozen=True)
class Sheet:
    header: list[str]
    """In lower case."""
    problems: Problems
    _records: Iterator[tuple[int, list[str]]]

    @classmethod
    def read(cls, path: Path, needed: Iterable[str]) -> "Sheet":
        problems = Problems(path)
        records = _records(read_text(path), problems)
        line, cells = next(records, (1, []))
        header = [cell.lower() for cell in cells]
        if missing := [name for name in needed if name not in header]:
            problems.add(line, f"the header has no column {', '.join(missing)}")
        if twice := [name for name, count in Counter(header).items() if name and count > 1]:
            problems.add(line, f"the header has the column {twice[0]} twice")
        problems.refuse_if_any()
        while not header[-1]:
            header.pop()
        return cls(header, problems, records)

    def rows(self) -> Iterator[tuple[int, dict[str, str]]]:
        """Each well-formed row with its line. The others are refused once all have been seen."""
        width = len(self.header)
        for line, cells in self._records:
            if len(cells) < width or any(cells[width:]):
                self.problems.add(line, f"the row has {len(cells)} cells, and the header {width}")
            else:
                yield line, dict(zip(self.header, cells, strict=False))
        self.problems.refuse_if_any()


def _records(text: str, problems: Problems) -> Iterator[tuple[int, list[str]]]:
    first = text.lstrip().partition("\n")[0]
    delimiter = max(",;\t", key=first.count)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if any(cells) and cells[0] != "sep=":  # Excel's note of the delimiter.
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        problems.add(line, error)
