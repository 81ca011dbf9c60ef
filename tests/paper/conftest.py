import pytest

from ppcomo.data.download import Download


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    """A test that would reach for a publisher's server fails instead."""
    fetch = Download.fetch

    def guarded(download, folder):
        assert download.url.startswith("http://127.0.0.1:"), f"would download {download.url}"
        return fetch(download, folder)

    monkeypatch.setattr(Download, "fetch", guarded)
