"""Install ppcomo into this Python's environment, with the Paddle build that suits the machine.

python tools/install.py [EXTRA...]
"""

import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
OWN_BUILD = "For Paddle 3 on a GPU, see docs/getting-started.md"
GPU_SELF_TEST = """
import paddle
from ppcomo import COMO
paddle.set_device("gpu")
layer = COMO(3, 8)
layer(paddle.randn([4, 3, 8, 8])).square().mean().backward()
assert 0 < float(layer.conv.weight.grad.abs().sum()) < float("inf")
"""


def pip(*arguments: str, check: bool = True) -> bool:
    command = [sys.executable, "-m", "pip", "--quiet", *arguments]
    return subprocess.run(command, check=check).returncode == 0


def install(extras: list[str], *pins: str, check: bool = True) -> bool:
    return pip("install", "--editable", f"{ROOT}[{','.join(extras)}]", *pins, check=check)


def output_of(*command: str) -> tuple[bool, str]:
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=180, check=False)
    except subprocess.TimeoutExpired:
        return False, "no answer in three minutes"
    return done.returncode == 0, done.stdout + done.stderr


def version_of(distribution: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=distribution)), None)


def remove(distribution: str) -> None:
    """The two builds install the same module, so one must go before the other comes."""
    if version_of(distribution):
        pip("uninstall", "--yes", distribution)


def self_test_failure() -> str | None:
    passed, output = output_of(sys.executable, "-c", GPU_SELF_TEST)
    return None if passed else output.strip().rpartition("\n")[2] or "it crashed"


def why_not_gpu(extras: list[str]) -> str | None:
    """Try PyPI's GPU build, and say what stands against it."""
    if not shutil.which("nvidia-smi") or "GPU 0" not in output_of("nvidia-smi", "-L")[1]:
        return "there is no NVIDIA GPU"
    if sys.version_info >= (3, 13):
        return f"PyPI has paddlepaddle-gpu for Python 3.12, not for Python 3.13. {OWN_BUILD}"
    remove("paddlepaddle")
    if not install(["gpu", *extras], check=False):
        return f"paddlepaddle-gpu could not be installed. {OWN_BUILD}"
    if failure := self_test_failure():
        return (
            "PyPI's paddlepaddle-gpu, which needs CUDA 11.8 and cuDNN 8.6, failed its self-test "
            f"({failure}). {OWN_BUILD}"
        )
    return None


def keep_gpu_build(version: str, extras: list[str]) -> None:
    """It may be from another index, or for a GPU that only a cluster's other nodes have."""
    install(["gpu", *extras], f"paddlepaddle-gpu=={version}")
    print(f"Keeping paddlepaddle-gpu {version}, which was installed already.")
    if failure := self_test_failure():
        print(
            f"It failed its self-test on the GPU ({failure}). For the CPU build instead, "
            "uninstall it and run tools/install.py again."
        )


def main(extras: list[str]) -> None:
    print("Installing ppcomo and what it needs; the first time takes a few minutes.", flush=True)
    if version := version_of("paddlepaddle-gpu"):
        keep_gpu_build(version, extras)
    elif reason := why_not_gpu(extras):
        remove("paddlepaddle-gpu")
        install(["cpu", *extras])
        print(f"Using paddlepaddle, the CPU build: {reason}.")
    else:
        print("Using paddlepaddle-gpu: there is an NVIDIA GPU, and the self-test passed on it.")


if __name__ == "__main__":
    main(sys.argv[1:])
