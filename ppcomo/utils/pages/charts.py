"""How every chart looks."""

import io
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from ppcomo.utils.pages.fonts import families_for

_STYLE: Any = {
    "font.size": 9,
    "text.parse_math": False,  # A `$` in a user's name is no formula.
    "svg.fonttype": "path",  # So that the reader needs no font.
    "svg.hashsalt": "ppcomo",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
}


def chart_style(texts: Iterable[str]) -> AbstractContextManager[None]:
    """Draw and save under this. `texts` are the user's own; show each through `fonts.legible`."""
    return matplotlib.rc_context(_STYLE | {"font.family": families_for(texts)})


def to_svg(figure: Figure) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="svg", metadata={"Date": None})
    return file.getvalue()
