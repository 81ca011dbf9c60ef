"""What computes an exported model: OpenVINO for ONNX, Paddle Inference for Paddle's format."""

import sys
from pathlib import Path

from ppcomo.deploy.manifest import Precision
from ppcomo.deploy.runtimes.base import Runtime
from ppcomo.frameworks import require
from ppcomo.process import thread_count

__all__ = ["Runtime", "default_threads", "load_runtime"]


def load_runtime(models: list[list[Path]], precision: Precision, threads: int) -> Runtime:
    """`models` are an export's."""
    if (graph := models[0][0]).suffix == ".onnx":
        from ppcomo.deploy.runtimes.openvino_runtime import OpenVinoRuntime

        return OpenVinoRuntime(graph, precision, threads)
    require("paddle")
    from ppcomo.deploy.runtimes.paddle_runtime import PaddleRuntime

    return PaddleRuntime(models, precision, threads)


def default_threads() -> int:
    """`thread_count`, but not misled by the `OMP_NUM_THREADS=1` that importing Paddle leaves."""
    if "paddle" in sys.modules and thread_count() == 1:
        import psutil
        from joblib import cpu_count

        if "OMP_NUM_THREADS" not in psutil.Process().environ():  # As the process started.
            return cpu_count(only_physical_cores=True)
    return thread_count()
