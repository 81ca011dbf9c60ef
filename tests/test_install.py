"""The installer with a stand-in for pip, and the Makefile's commands."""

import os
import runpy
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
from helpers import ROOT

CPU, GPU = "paddlepaddle", "paddlepaddle-gpu"
needs_make = pytest.mark.skipif(not shutil.which("make"), reason="needs make")


def installed_after(before, *, card=True, works=True, python=(3, 12)):
    """The Paddle builds that the installer leaves, and those that it uninstalled."""
    main = runpy.run_path(str(ROOT / "tools/install.py"))["main"]
    builds, removed = dict(before), []

    def pip(verb, _, target, *pins, check=True):
        if verb == "uninstall":
            removed.append(target)
            del builds[target]
        elif "[gpu" in target:
            builds.setdefault(GPU, "2.6.2")
        else:
            builds.setdefault(CPU, "3.3.1")
        return True

    def output_of(program, *_):
        if program == "nvidia-smi":
            return True, "GPU 0: Tesla T4"
        return card and works, "Traceback\nlibcudnn.so is missing"

    main.__globals__.update(
        pip=pip,
        output_of=output_of,
        version_of=builds.get,
        shutil=SimpleNamespace(which=lambda _: card),
        sys=SimpleNamespace(executable="python", version_info=python),
    )
    main([])
    return builds, removed


@pytest.mark.parametrize("before", [{GPU: "3.2.0"}, {GPU: "3.2.0", CPU: "3.3.1"}])
@pytest.mark.parametrize("machine", [{}, {"card": False}, {"works": False}, {"python": (3, 13)}])
def test_a_gpu_build_that_is_there_stays(before, machine, capsys):
    assert installed_after(before, **machine) == (before, [])
    failed = False in machine.values()
    assert ("libcudnn.so is missing" in capsys.readouterr().out) == failed


@pytest.mark.parametrize(
    ("machine", "left", "removed", "words"),
    [
        ({}, GPU, [CPU], "self-test passed"),
        ({"card": False}, CPU, [], "no NVIDIA GPU"),
        ({"works": False}, CPU, [CPU, GPU], "CUDA 11.8 and cuDNN 8.6"),
        ({"python": (3, 13)}, CPU, [], "Python 3.13"),
    ],
)
def test_pypis_gpu_build_is_taken_only_where_it_works(machine, left, removed, words, capsys):
    builds, gone = installed_after({CPU: "3.3.1"}, **machine)
    assert (list(builds), gone) == ([left], removed)
    assert words in capsys.readouterr().out


def make(*arguments, **environment):
    outer = {key: value for key, value in os.environ.items() if not key.startswith("MAKE")}
    command = ["make", "--no-print-directory", "-C", ROOT, *arguments]
    return subprocess.run(command, env=outer | environment, capture_output=True, text=True)


def commands_of(*arguments):
    """All that a fresh checkout would run."""
    return make("--dry-run", "--always-make", *arguments).stdout.splitlines()


@needs_make
def test_on_windows_the_environments_programs_are_in_scripts():
    commands = commands_of("OS=Windows_NT", "demo", "test", "test-gpu", "test-release")
    assert ".venv/Scripts/python tools/install.py" in commands
    assert not [command for command in commands if ".venv/bin" in command]


@needs_make
def test_one_backends_gpu_tests_install_nothing_and_both_are_asked_for_by_default():
    [command] = commands_of("test-gpu", "BACKEND=torch", "PYTHON=mine")
    assert command.startswith("mine -m pytest")
    assert commands_of("test-gpu")[-1].endswith("--gpu=paddle --gpu=torch")


@needs_make
@pytest.mark.parametrize(
    ("backend", "words"), [("torch", "torch finds no GPU"), ("paddle", "paddle is not installed")]
)
def test_gpu_tests_fail_if_the_backend_asked_for_cannot_run(backend, words, tmp_path):
    absent = "paddle", "visualdl", "pooch", "pillow_heif", "noto_cjk_sans_sc_regular"
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys\nsys.modules.update(dict.fromkeys({absent}))"
    )
    machine = {"PYTHONPATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    done = make("test-gpu", f"BACKEND={backend}", f"PYTHON={sys.executable}", **machine)
    assert done.returncode and words in done.stdout, done.stdout + done.stderr
    assert "skipped" not in done.stdout.splitlines()[-1]
