"""PaddleClas's wheel and its checkout, for the tests that compare with them."""

import importlib
import os
import sys
from pathlib import Path

import pytest

CHECKOUT = (
    Path(os.environ["PADDLECLAS_SRC"]).resolve() if os.environ.get("PADDLECLAS_SRC") else None
)
needs_checkout = pytest.mark.skipif(
    CHECKOUT is None, reason="needs the PaddleClas checkout that PADDLECLAS_SRC names"
)


def from_wheel(module=""):
    return pytest.importorskip(f"paddleclas.{module}".rstrip("."))


def from_checkout(module):
    if CHECKOUT is None:
        pytest.skip(needs_checkout.kwargs["reason"])
    if str(CHECKOUT) not in sys.path:
        sys.path.append(str(CHECKOUT))  # Last: its paddleclas.py must not hide the wheel.
        importlib.import_module("ppcls.utils.logger").init_logger()
    return importlib.import_module(f"ppcls.{module}")
