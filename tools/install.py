"""Install ppcomo into this Python's environment, with the Paddle build that suits the machine.

python tools/install.py [EXTRA...]
"""

import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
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


def install(extras: list[str], *, check: bool = True) -> bool:
    return pip("install", "--editable", f"{ROOT}[{','.join(extras)}]", check=check)


def output_of(*command: str) -> tuple[bool, str]:
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=180, check=False)
    except subprocess.TimeoutExpired:
        return False, "no answer in three minutes"
    return done.returncode == 0, done.stdout + done.stderr


def remove(distribution: str) -> None:
    """The two builds install the same module, so one must go before the other comes."""
    if any(metadata.distributions(name=distribution)):
        pip("uninstall", "--yes", distribution)


def why_not_gpu(extras: list[str]) -> str | None:
    """Try the GPU build, and say what stands against it."""
    if not shutil.which("nvidia-smi") or "GPU 0" not in output_of("nvidia-smi", "-L")[1]:
        return "there is no NVIDIA GPU"
    remove("paddlepaddle")
    if not install(["gpu", *extras], check=False):
        return "paddlepaddle-gpu could not be installed"
    passed, output = output_of(sys.executable, "-c", GPU_SELF_TEST)
    if passed:
        return None
    last_line = output.strip().rpartition("\n")[2]
    return f"paddlepaddle-gpu failed its self-test ({last_line})"


def main(extras: list[str]) -> None:
    print("Installing ppcomo and what it needs; the first time takes a few minutes.", flush=True)
    if reason := why_not_gpu(extras):
        remove("paddlepaddle-gpu")
        install(["cpu", *extras])
        print(f"Using paddlepaddle, the CPU build: {reason}.")
    else:
        print("Using paddlepaddle-gpu: there is an NVIDIA GPU, and the self-test passed on it.")


if __name__ == "__main__":
    main(sys.argv[1:])
