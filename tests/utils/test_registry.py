"""A component's module that fails to import, and blueprints with parts that don't exist."""

import importlib
import sys
from pathlib import Path

import pytest

from ppcomo import UserError
from ppcomo.blueprints.parts import Pool
from ppcomo.models.frameworks import framework
from ppcomo.utils.registry import Registry

REGISTERS = "from shelf import FIRST, SECOND\nFIRST.add('{0}', 1, __name__)\n"
REGISTERS += "SECOND.add('{0}', 2, __name__)\n"


@pytest.fixture
def shelf(monkeypatch):
    """A package of three modules that fill two registries. The middle one fails at its end."""
    Path("shelf").mkdir()
    Path("shelf/__init__.py").touch()
    for name in "abc":
        fails = "import missing_library" * (name == "b")
        Path(f"shelf/{name}.py").write_text(REGISTERS.format(name) + fails)
    monkeypatch.syspath_prepend(Path.cwd())
    package = importlib.import_module("shelf")
    package.FIRST, package.SECOND = Registry("thing", "shelf"), Registry("thing", "shelf")
    yield package
    for name in [it for it in sys.modules if it.startswith(("shelf", "missing_library"))]:
        del sys.modules[name]


def test_the_error_comes_again_until_it_is_fixed(shelf):
    for registry in (shelf.FIRST, shelf.FIRST, shelf.SECOND, shelf.FIRST):
        with pytest.raises(ModuleNotFoundError, match="missing_library"):
            registry["a"]
    Path("missing_library.py").touch()
    importlib.invalidate_caches()
    assert shelf.FIRST.entries == dict.fromkeys("abc", 1)
    assert shelf.SECOND.entries == dict.fromkeys("abc", 2)


def test_a_module_that_uses_the_registry_before_it_fails(shelf):
    Path("shelf/b.py").write_text(REGISTERS.format("b") + "FIRST['a']\n1 / 0")
    for use in (lambda: importlib.import_module("shelf.b"), lambda: shelf.FIRST["a"]):
        with pytest.raises(ZeroDivisionError):
            use()


@pytest.mark.parametrize("twice", ["a", "b"])
def test_a_name_that_is_taken_is_refused_each_time(shelf, twice):
    Path("shelf/b.py").write_text(REGISTERS.format("b") + REGISTERS.format(twice))
    for _ in range(2):
        with pytest.raises(UserError, match=f"{twice} is already registered"):
            shelf.FIRST["c"]


@pytest.mark.parametrize("backend", ["paddle", "torch"])
@pytest.mark.parametrize("part", [Pool("maximum", 2, 2), "relu", None], ids=str)
def test_an_unknown_part_is_refused(part, backend):
    pytest.importorskip(backend)
    with pytest.raises(UserError, match="a blueprint can't hold"):
        framework(backend).build({"stem": [part]})
