"""Users' names in any script, on a machine with no font of its own."""

import base64
import io
import re
import unicodedata
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from fontTools.ttLib import TTFont
from matplotlib import font_manager
from matplotlib.figure import Figure

import ppcomo
from ppcomo.blueprints.parts import Conv, Head
from ppcomo.blueprints.registry import MODELS
from ppcomo.data.source import Dataset
from ppcomo.dissect.comparison import concept_bars
from ppcomo.engine.predictions import Predictions
from ppcomo.utils.pages import fonts, write_page
from ppcomo.utils.tables import write_csv

# matplotlib warns of each box that it draws.
pytestmark = pytest.mark.filterwarnings("error:Glyph")
CJK = ["猫和门", "臺灣黑熊", "いぬ・ネコ", "고양이"]
THAI = "ไก่"


def forget_fonts():
    for function in (fonts._family_of, fonts._cjk_families, fonts._system_families):
        function.cache_clear()


@pytest.fixture(autouse=True)
def bare_machine(monkeypatch):
    manager = font_manager.fontManager
    monkeypatch.setattr(font_manager, "findSystemFonts", list)
    monkeypatch.setattr(manager, "ttflist", [it for it in manager.ttflist if "CJK" not in it.name])
    forget_fonts()
    yield
    forget_fonts()


@pytest.fixture
def logged(monkeypatch):
    lines = []
    monkeypatch.setattr(fonts.log, "warning", lambda line, *values: lines.append(line % values))
    return lines


@pytest.fixture
def drawn_names(monkeypatch, tmp_path):
    """Write an evaluation's details, and return what the confusion matrix calls the classes."""
    figures, save = [], Figure.savefig
    monkeypatch.setattr(
        Figure, "savefig", lambda it, *a, **k: figures.append(it) or save(it, *a, **k)
    )

    def draw(names):
        numbers = np.arange(len(names))
        group = SimpleNamespace(is_main=True, all_gather=lambda work: [work()])
        batches = SimpleNamespace(
            dataset=Dataset(names, numbers), group=group, class_num=len(names)
        )
        predictions = Predictions(batches, names)
        predictions.observe(SimpleNamespace(indices=numbers), np.eye(len(names)))
        predictions.write(tmp_path)
        return [label.get_text() for label in figures[-1].axes[0].get_yticklabels()]

    return draw


def page_titled(title):
    Path("mine.html").write_text('{% extends "base.html" %}')
    write_page(Path("page.html"), Path("mine.html"), title=title)
    return Path("page.html").read_text("utf-8")


def embedded_characters(page):
    [data] = re.findall(r"url\(data:font/woff;base64,([^)]+)\)", page)
    return set(map(chr, TTFont(io.BytesIO(base64.b64decode(data))).getBestCmap()))


def test_the_confusion_matrix_names_each_class(drawn_names, logged):
    from_macos = unicodedata.normalize("NFD", "강아지")
    names = [*CJK, "Żółw $x$", from_macos, "长" * 40]
    assert drawn_names(names) == [*CJK, "Żółw $x$", "강아지", "长" * 14 + "…"]
    assert not logged


def test_a_class_that_no_font_can_draw_gets_its_number(drawn_names, logged):
    assert drawn_names(["猫", THAI, "not UTF-8 \udcff"]) == ["猫", "class 1", "class 2"]
    assert len(logged) == 1 and THAI[0] in logged[0]
    assert THAI in Path("per_class.csv").read_text("utf-8-sig")


def test_everything_is_written_without_the_font_package(drawn_names, logged, monkeypatch):
    monkeypatch.setattr(fonts, "CJK_PACKAGE", "not_installed")
    assert drawn_names(["cat", "猫"]) == ["cat", "class 1"]
    assert "<h1>猫[U+732B]</h1>" in page_titled("猫")
    assert ["pip install not_installed" in line for line in logged] == [True, True]


def test_a_font_of_the_machines_is_used_but_not_embedded(drawn_names, logged, monkeypatch):
    assert drawn_names(["ᶄ", "b"]) == ["class 0", "b"]
    file = font_manager.findfont("STIXGeneral")
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: [file])
    forget_fonts()
    assert drawn_names(["ᶄ", "b"]) == ["ᶄ", "b"]
    assert "<h1>ᶄ</h1>" in (page := page_titled("ᶄ")) and "@font-face" not in page
    assert len(logged) == 1


def test_right_to_left_text_is_never_drawn_backwards(monkeypatch):
    for laid_out, expected in {True: "قطة", False: "class 0"}.items():
        monkeypatch.setattr(fonts, "_LAYS_OUT_RIGHT_TO_LEFT", laid_out)
        assert fonts.legible("قطة", "class 0") == expected


def test_a_page_carries_just_the_characters_that_it_needs(logged):
    assert "@font-face" not in page_titled("Żółw ± кот")
    page = page_titled(f"{' '.join(CJK)} {THAI}")
    assert embedded_characters(page) >= set("".join(CJK))
    assert len(page) < 30_000
    assert f"{CJK[-1]} {THAI}[U+0E44 U+0E01 U+0E48]</h1>" in page
    assert len(logged) == 1


def test_a_report_shows_its_networks_and_variants(cli, monkeypatch):
    from experiments.test_report import write_run

    def 小网络(class_num, 方式="一"):
        return {"stem": Conv(3, 4), "head": Head(4, class_num)}

    monkeypatch.setattr(MODELS, "_entries", dict(MODELS.entries))
    ppcomo.register_model(小网络)
    for options in ([], ["Arch.方式=고ก"]):
        write_run("小网络", 70, 0, "Global.epochs=2", *options)
    cli("report", "runs", "--title", "结果").ok()
    page = Path("output/report/report.html").read_text("utf-8")
    assert embedded_characters(page) >= set("结果小网络方式고")
    plots = [path.read_text("utf-8") for path in Path("output/report/plots").iterdir()]
    assert len(plots) == 4
    assert all("小网络" in it and "方式=고[U+0E01]" in it and "NotoSansCJK" in it for it in plots)


def test_the_bars_of_concepts_show_networks_and_categories():
    scores = SimpleNamespace(concepts_by_category=lambda: {"纹理": 2, "ก": 1})
    svg = concept_bars({"실험": scores, "ข": scores}).decode()
    assert all(it in svg for it in ["纹理", "실험", "[U+0E01]", "[U+0E02]", "NotoSansCJK"])
    assert "<text" not in svg


def test_excel_is_told_of_utf8_where_it_matters():
    write_csv(Path("a.csv"), ["class"], [["猫"]])
    write_csv(Path("b.csv"), ["class"], [["cat"]])
    assert Path("a.csv").read_bytes() == "class\r\n猫\r\n".encode("utf-8-sig")
    assert Path("b.csv").read_bytes() == b"class\r\ncat\r\n"
