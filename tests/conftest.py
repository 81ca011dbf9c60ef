import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, TINY, Result, write_folders
from hypothesis import settings

from ppcomo.cli import main
from ppcomo.data.download import Download
from ppcomo.utils import user_code
from ppcomo.utils.frameworks import FRAMEWORKS

os.environ.setdefault("PPCOMO_KERNEL_CACHE", str(ROOT / ".pytest_cache/kernels"))
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    meaning = "test_gpu.py tests this backend, and fails rather than skips if it finds no GPU"
    parser.addoption("--gpu", action="append", default=[], choices=list(FRAMEWORKS), help=meaning)


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    """Each test works in its own folder, and finds no data set of the user's."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PPCOMO_DATA", str(tmp_path / "data"))
    monkeypatch.setattr(user_code, "imported", [])
    monkeypatch.setattr(user_code, "sources", {})


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    """A test that would reach for a publisher's server fails instead."""
    fetch = Download.fetch

    def guarded(download, folder):
        assert download.url.startswith("http://127.0.0.1:"), f"would download {download.url}"
        return fetch(download, folder)

    monkeypatch.setattr(Download, "fetch", guarded)


@pytest.fixture
def cli(capfd):
    """Run `ppcomo ARGUMENT...` in this process. Keyword `o` is a dictionary of overrides."""

    def run(*arguments, o=None):
        overrides = [word for key, value in (o or {}).items() for word in ("-o", f"{key}={value}")]
        capfd.readouterr()
        status = main([*map(str, arguments), *overrides])
        return Result(status, *capfd.readouterr())

    return run


@pytest.fixture(scope="session")
def shared():
    """The folder of outside data that PPCOMO_TEST_DATA names."""
    folder = os.environ.get("PPCOMO_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("needs the outside data that PPCOMO_TEST_DATA names")
    return Path(folder)


@pytest.fixture(scope="session")
def cifar100(shared, tmp_path_factory):
    """A data folder with the first 500 training and 200 test images of the real CIFAR-100."""
    folder = tmp_path_factory.mktemp("cifar100")
    unpack = [sys.executable, shared / "cifar100/unpack.py", "python", folder]
    subprocess.run([*unpack, "--train", "500", "--test", "200"], check=True)
    return folder


@pytest.fixture
def folders(tmp_path):
    """Three colour classes in the default data folder, which `helpers.TINY` trains on."""
    return write_folders(tmp_path / "data")


@pytest.fixture(scope="session")
def tiny_run(tmp_path_factory):
    """A finished run of `helpers.TINY`. Copy it before changing it."""
    root = tmp_path_factory.mktemp("tiny")
    places = [
        f"Global.data_dir={write_folders(root / 'data')}",
        f"Global.output_dir={root / 'run'}",
    ]
    assert main(["train", "-c", str(TINY), "-o", places[0], "-o", places[1]]) == 0
    return root / "run"
