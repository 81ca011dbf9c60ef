"""What computes an exported model: OpenVINO for ONNX, Paddle Inference for Paddle's format."""

from pathlib import Path

from ppcomo.deploy.manifest import Precision
from ppcomo.deploy.runtimes.base import Runtime
from ppcomo.utils.frameworks import require

__all__ = ["Runtime", "load_runtime"]


def load_runtime(models: list[list[Path]], precision: Precision, threads: int) -> Runtime:
    """`models` are an export's."""
    if (graph := models[0][0]).suffix == ".onnx":
        from ppcomo.deploy.runtimes.openvino_runtime import OpenVinoRuntime

        return OpenVinoRuntime(graph, precision, threads)
    require("paddle")
    from ppcomo.deploy.runtimes.paddle_runtime import PaddleRuntime

    return PaddleRuntime(models, precision, threads)
