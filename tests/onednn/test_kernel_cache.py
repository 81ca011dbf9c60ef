"""Machine code is kept between processes, and a cache that is of no use changes nothing."""

import os
import subprocess
import sys
from pathlib import Path

import joblib
import numpy as np
import pytest
from disassembly import OBJDUMP, avx512_instructions

from ppcomo.onednn.buffer import Buffer
from ppcomo.onednn.kernels import elementwise, jit
from ppcomo.onednn.library import Isa, has


@pytest.fixture
def traces(monkeypatch):
    """Runs a kernel as a new process would, and returns how often it had to be generated."""
    calls, trace = [], jit._trace
    monkeypatch.setattr(jit, "_trace", lambda *given: calls.append(1) or trace(*given))
    monkeypatch.setenv("PPCOMO_KERNEL_CACHE", str(Path("kernels").absolute()))

    def forget():
        for cached in (jit._compile, jit._disk_cache):
            cached.cache_clear()

    def run():
        forget()
        calls.clear()
        x, y = Buffer.of_array(np.arange(40.0)), Buffer.empty((40,))
        elementwise.copy(x, y, 40)
        np.testing.assert_array_equal(y, np.arange(40))
        return len(calls)

    yield run
    forget()


def test_a_kernel_is_generated_once(traces):
    assert [traces(), traces()] == [1, 0]


def test_other_source_or_another_processor_has_its_own(traces, monkeypatch):
    traces()
    monkeypatch.setattr(jit, "_origin", lambda: "another")
    assert traces() == 1


@pytest.mark.skipif(not OBJDUMP, reason="needs objdump")
def test_a_limit_on_onednn_holds_for_our_code_whatever_is_cached(traces):
    if not has(Isa.AVX512):
        pytest.skip("there is no AVX-512 to hold back")
    traces()
    [native] = Path("kernels").rglob("output.pkl")
    assert avx512_instructions(joblib.load(native))
    script = """
from ppcomo.onednn.kernels.elementwise import Buffer, copy
x = Buffer.of_array(range(40))
copy(x, x.like(), 40)
"""
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
    [limited] = set(Path("kernels").rglob("output.pkl")) - {native}
    assert not avx512_instructions(joblib.load(limited))


@pytest.mark.parametrize("damage", [lambda data: data[:-100], lambda data: bytes(len(data))])
def test_a_damaged_entry_is_replaced(traces, damage):
    traces()
    [entry] = Path("kernels").rglob("output.pkl")
    entry.write_bytes(damage(entry.read_bytes()))
    assert [traces(), traces()] == [1, 0]


def test_a_folder_that_cannot_be_made(traces):
    Path("kernels").write_text("a file")
    assert [traces(), traces()] == [1, 1]
