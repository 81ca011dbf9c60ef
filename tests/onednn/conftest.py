import paddle
import pytest
from disassembly import OBJDUMP, avx512_instructions
from paddle import nn
from paddle.base import core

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
def forbid_stock_convolutions():
    """From its call on, by Paddle's own count of the kernels that it runs."""

    def convolutions():
        return {name: it for name, it in core.get_low_precision_op_list().items() if "conv" in name}

    before = []
    paddle.set_flags({"FLAGS_low_precision_op_list": 1})
    nn.Conv2D(1, 1, 1)(paddle.ones([1, 1, 1, 1]))
    yield lambda: before.append(convolutions())
    paddle.set_flags({"FLAGS_low_precision_op_list": 0})
    assert before[0], "Paddle doesn't count"
    assert convolutions() == before[0]
