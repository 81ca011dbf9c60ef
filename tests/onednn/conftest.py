import pytest

from ppcomo import onednn


@pytest.fixture(autouse=True)
def two_threads():
    if reason := onednn.unavailable_reason():
        pytest.skip(reason)
    onednn.set_threads(2)


@pytest.fixture
def forbid_stock_convolutions(monkeypatch):
    """Below `Conv2D.forward`: with that patched, stock Paddle would be right to run."""
    target = "paddle.nn.functional.conv._conv_nd"
    return lambda: monkeypatch.setattr(target, lambda *_, **__: pytest.fail("a stock one ran"))
