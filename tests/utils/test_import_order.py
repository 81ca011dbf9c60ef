"""Windows' rule that PyTorch loads before Paddle, with stand-ins for both."""

import importlib
import platform
import sys
from importlib import metadata

import pytest

from ppcomo import UserError
from ppcomo.utils.frameworks import require

TORCH = "import sys\nif 'paddle' in sys.modules: raise OSError('WinError 127')"


@pytest.fixture(autouse=True)
def windows(monkeypatch, tmp_path):
    (tmp_path / "paddle.py").touch()
    (tmp_path / "torch.py").write_text(TORCH)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(platform, "system", lambda: "Windows")
    monkeypatch.setattr(metadata, "distributions", lambda name: [])
    for name in ("paddle", "torch"):
        monkeypatch.setitem(sys.modules, name, None)  # So that the stand-in goes afterwards.
        del sys.modules[name]


def use(name):
    require(name)
    return importlib.import_module(name)


def test_pytorch_can_be_used_after_paddle():
    use("paddle")
    assert use("torch") is sys.modules["torch"]


@pytest.mark.parametrize("case", ["Linux", "GPU build", "broken PyTorch"])
def test_paddle_alone_does_not_depend_on_pytorch(case, monkeypatch, tmp_path):
    if case == "Linux":
        monkeypatch.setattr(platform, "system", lambda: "Linux")
    elif case == "GPU build":
        monkeypatch.setattr(metadata, "distributions", lambda name: [name])
    else:
        (tmp_path / "torch.py").write_text("raise OSError")
    use("paddle")
    assert "torch" not in sys.modules


def test_paddle_imported_by_the_user_still_works_and_pytorch_says_what_to_do():
    assert importlib.import_module("paddle") is use("paddle")
    with pytest.raises(UserError, match=r"WinError 127.*import torch first"):
        use("torch")
