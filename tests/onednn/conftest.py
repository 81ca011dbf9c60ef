import pytest

from ppcomo import onednn


@pytest.fixture(autouse=True)
def two_threads():
    if reason := onednn.unavailable_reason():
        pytest.skip(reason)
    onednn.set_threads(2)
