import pytest
from disassembly import OBJDUMP, avx512_instructions

from ppcomo import onednn
from ppcomo.onednn.library import Isa, has


@pytest.fixture(autouse=True)
def two_threads():
    if reason := onednn.unavailable_reason():
        pytest.skip(reason)
    onednn.set_threads(2)


@pytest.fixture(autouse=True)
def held_to_avx2(two_threads, monkeypatch):
    """Where oneDNN uses no AVX-512, no kernel of ours may, be it new or from the cache."""
    from ppcomo.onednn.kernels import jit  # It needs llvmlite.

    def link(code, name, link=jit._link):
        assert not avx512_instructions(code), name
        return link(code, name)

    if OBJDUMP and not has(Isa.AVX512):
        monkeypatch.setattr(jit, "_link", link)


@pytest.fixture
def forbid_stock_convolutions(monkeypatch):
    """Below `Conv2D.forward`: with that patched, stock Paddle would be right to run."""
    target = "paddle.nn.functional.conv._conv_nd"
    return lambda: monkeypatch.setattr(target, lambda *_, **__: pytest.fail("a stock one ran"))
