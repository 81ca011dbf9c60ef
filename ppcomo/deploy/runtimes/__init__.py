"""What computes an exported model: OpenVINO for ONNX, Paddle Inference for Paddle's format."""

import sys
from contextlib import suppress
from pathlib import Path

from ppcomo.deploy.manifest import Precision
from ppcomo.deploy.runtimes.base import Runtime
from ppcomo.frameworks import require
from ppcomo.process import thread_count

__all__ = ["Runtime", "default_threads", "load_runtime"]


def load_runtime(files: list[Path], precision: Precision, threads: int) -> Runtime:
    if files[0].suffix == ".onnx":
        from ppcomo.deploy.runtimes.openvino_runtime import OpenVinoRuntime

        return OpenVinoRuntime(files[0], precision, threads)
    require("paddle")
    from ppcomo.deploy.runtimes.paddle_runtime import PaddleRuntime

    return PaddleRuntime(files, precision, threads)


def default_threads() -> int:
    """`thread_count`, but not misled by the `OMP_NUM_THREADS=1` that importing Paddle leaves."""
    if thread_count() == 1 and "paddle" in sys.modules:
        with suppress(OSError):  # Only Linux tells what the process started with.
            if b"OMP_NUM_THREADS=" not in Path("/proc/self/environ").read_bytes():
                from joblib import cpu_count

                return cpu_count(only_physical_cores=True)
    return thread_count()
