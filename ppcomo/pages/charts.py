"""How every chart looks. Draw under `matplotlib.rc_context(STYLE)`."""

import io
from typing import Any

from matplotlib.figure import Figure

STYLE: Any = {
    "font.size": 9,
    "text.parse_math": False,  # A `$` in a user's name is no formula.
    "svg.hashsalt": "ppcomo",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
}


def to_svg(figure: Figure) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="svg", metadata={"Date": None})
    return file.getvalue()
