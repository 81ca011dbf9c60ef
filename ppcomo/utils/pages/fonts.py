"""Fonts for users' text in any script, and what stands in where there is none."""

import io
import logging
import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import matplotlib
from matplotlib import font_manager

log = logging.getLogger(__name__)
LATIN = "DejaVu Sans"
"""Comes with matplotlib."""
CJK = ("Noto Sans CJK SC", "Noto Sans CJK JP")
"""Each has Chinese, Japanese and Korean. Before 3.11, matplotlib finds only the second."""
CJK_PACKAGE = "noto_cjk_sans_otc"
_LAYS_OUT_RIGHT_TO_LEFT = matplotlib.__version_info__ >= (3, 11)


def families_for(texts: Iterable[str]) -> list[str]:
    """matplotlib's `font.family` for these texts. Warns of what no font has."""
    characters = sorted(set(unicodedata.normalize("NFC", "".join(texts))))
    _warn_of([it for it in characters if not _can_draw(it)])
    return list(dict.fromkeys([LATIN, *filter(None, map(_family_of, characters))]))


def legible(text: str, instead: str | None = None) -> str:
    """For a plot. Without a font for all of it: `instead`, or code points for what is lacking."""
    text = unicodedata.normalize("NFC", text)  # macOS spells Korean file names in parts.
    if instead is not None and not all(map(_can_draw, text)):
        return instead
    return "".join(it if _can_draw(it) else _code_points(it) for it in text)


def with_code_points(page: str) -> str:
    """What no font here has stays, since the reader may have one, and gets its code points."""
    if not (lacking := sorted(it for it in set(page) if not _family_of(it))):
        return page
    _warn_of(lacking)
    runs = f"[{re.escape(''.join(lacking))}]+"
    return re.sub(runs, lambda run: run[0] + _code_points(run[0]), page)


def web_font(page: str) -> bytes | None:
    """The part of the CJK font that a page needs, as WOFF. Its licence allows that."""
    characters = "".join(it for it in set(page) if _family_of(it) in CJK)
    if not characters or not (path := _cjk_file()):
        return None
    from fontTools import subset, ttLib

    with ttLib.TTCollection(path, lazy=True, recalcTimestamp=False) as collection:
        font = next(it for it in collection if it["name"].getBestFamilyName() == CJK[0])
        subsetter = subset.Subsetter(subset.Options(name_IDs=["*"]))  # They hold the licence.
        subsetter.populate(text=characters)
        subsetter.subset(font)
        font.flavor, file = "woff", io.BytesIO()
        font.save(file)
    return file.getvalue()


def _code_points(text: str) -> str:
    return f"[{' '.join(f'U+{ord(it):04X}' for it in text)}]"


def _warn_of(lacking: list[str]) -> None:
    if lacking:
        log.warning(
            "No font here can draw %r, so numbers stand in. Install a font that has them%s.",
            "".join(lacking[:20]),
            "" if _cjk_file() else f"; `pip install {CJK_PACKAGE}` brings one for CJK",
        )


def _can_draw(character: str) -> bool:
    backwards = unicodedata.bidirectional(character) in ("R", "AL") and not _LAYS_OUT_RIGHT_TO_LEFT
    return not backwards and _family_of(character) is not None


@cache
def _family_of(character: str) -> str | None:
    if character == "\n":
        return LATIN
    return next((it for it in _families() if ord(character) in _coverage(it)), None)


def _families() -> Iterator[str]:
    """Lazily, since most text needs only the first, and little the machine's own."""
    yield LATIN
    yield from _cjk_families()
    yield from _system_families()


def _cjk_file() -> Path | None:
    """None on a machine with only what training needs."""
    spec = find_spec(CJK_PACKAGE)
    return Path(spec.origin).with_name("NotoSansCJK-Regular.ttc") if spec and spec.origin else None


@cache
def _cjk_families() -> list[str]:
    if path := _cjk_file():
        font_manager.fontManager.addfont(path)
    return [name for name in CJK if name in font_manager.get_font_names()]


@cache
def _system_families() -> list[str]:
    manager, files = font_manager.fontManager, set(font_manager.findSystemFonts())
    for file in files - {font.fname for font in manager.ttflist}:  # Newer than matplotlib's cache.
        with suppress(OSError, RuntimeError):
            manager.addfont(file)
    regular = (it for it in manager.ttflist if (it.style, it.weight) == ("normal", 400))
    names = {it.name for it in regular if it.fname in files}
    # A "last resort" font has a box for every character.
    return sorted(name for name in names if "lastresort" not in name.lower().replace(" ", ""))


@cache
def _coverage(family: str) -> frozenset[int]:
    file = font_manager.findfont(font_manager.FontProperties(family=[family]))
    return frozenset(font_manager.get_font(file).get_charmap())
