import pytest

from ppcomo.cli import main


@pytest.fixture(scope="session")
def tiny_exports(tiny_run, tmp_path_factory):
    """`tiny_run` in each format. Copy one before changing it."""
    folders = {name: tmp_path_factory.mktemp(name) for name in ("paddle", "onnx")}
    for name, folder in folders.items():
        arguments = ["export_model", "-c", str(tiny_run / "config.yaml"), "--format", name]
        weights = f"Global.pretrained_model={tiny_run / 'latest'}"
        assert main([*arguments, "-o", weights, "-o", f"Global.save_inference_dir={folder}"]) == 0
    return folders


@pytest.fixture
def without_paddle2onnx(monkeypatch):
    monkeypatch.setattr("ppcomo.deploy.runtimes.is_installed", lambda it: it != "paddle2onnx")


@pytest.fixture
def on_tiny(cli, tiny_run, tmp_path):
    """Run a command on `tiny_run`'s weights. An export goes to `inference`."""

    def run(command, *arguments, o=None):
        settings = {
            "Global.pretrained_model": tiny_run / "latest",
            "Global.save_inference_dir": tmp_path / "inference",
        }
        return cli(command, "-c", tiny_run / "config.yaml", *arguments, o=settings | (o or {}))

    return run


@pytest.fixture(scope="session")
def pictures(tiny_run):
    """The twelve test images of `tiny_run`, each in its class's folder."""
    return sorted((tiny_run.parent / "data/test").glob("*/*.png"))
