"""What computes an exported model: OpenVINO for ONNX, Paddle Inference for Paddle's format.

This is also the one door to the libraries of the `deploy` extra. Imported plainly, two report home.
"""

import importlib
import logging
import os
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ppcomo.deploy.folder import Precision
from ppcomo.utils.errors import UserError
from ppcomo.utils.frameworks import is_installed, require

log = logging.getLogger(__name__)
_PIECE_PIXELS, _PIECE_IMAGES = 2**17, 16
_DIVERTING = threading.Lock()
_CONVERTER = "openvino.tools.ovc"


def require_extra(*names: str) -> None:
    if missing := [name for name in names if not is_installed(name)]:
        raise UserError(
            f"ONNX needs {' and '.join(missing)}. Install ppcomo's `deploy` extra: "
            'in a checkout, `pip install -e ".[deploy]"`.'
        )


@cache
def openvino() -> Any:
    """OpenVINO without its model converter, whose import sends a usage event to Intel."""
    require_extra("openvino")
    if "openvino" not in sys.modules:
        sys.modules[_CONVERTER] = None  # type: ignore[assignment]
        try:
            importlib.import_module("openvino")
        finally:
            del sys.modules[_CONVERTER]
    return importlib.import_module("openvino")


@cache
def onnxruntime() -> Any:
    """ONNX Runtime without its uploader, which reads this variable as the library starts."""
    require_extra("onnxruntime")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    module = importlib.import_module("onnxruntime")
    module.disable_telemetry_events()  # Older Windows builds know only this switch.
    return module


class Runtime(ABC):
    """A model on the CPU. A call uses all of `threads`, so callers lose nothing by taking turns."""

    name: str

    def __init__(self, precision: Precision, threads: int, *, has_bf16: bool) -> None:
        if precision == "bf16" and not has_bf16:
            log.warning("This processor has no bfloat16 instructions, so the model runs in fp32")
            precision = "fp32"
        self.precision = precision
        self.threads = threads
        self._turn = threading.Lock()

    def __call__(self, images: np.ndarray) -> np.ndarray:
        """The probabilities for one or more float32 NCHW images."""
        with self._turn:
            return self._compute(images)

    def describe(self) -> str:
        return f"{self.name} in {self.precision} on {self.threads} thread{'s' * (self.threads > 1)}"

    def piece_size(self, images: np.ndarray) -> int:
        """How many images one thread should compute at a time: more would only leave the cache."""
        return max(1, min(_PIECE_IMAGES, _PIECE_PIXELS // (images.shape[2] * images.shape[3])))

    @abstractmethod
    def _compute(self, images: np.ndarray) -> np.ndarray: ...


def load_runtime(models: list[list[Path]], precision: Precision, threads: int) -> Runtime:
    """`models` are an export's."""
    if (graph := models[0][0]).suffix == ".onnx":
        return OpenVinoRuntime(graph, precision, threads)
    return PaddleRuntime(models, precision, threads)


class OpenVinoRuntime(Runtime):
    """A few images are computed in turn, each by all threads. A batch is dealt out in pieces, each
    to one thread: nobody waits at the end of every layer, and a piece's maps stay in the cache.
    """

    name = "OpenVINO"

    def __init__(self, path: Path, precision: Precision, threads: int) -> None:
        self._core = openvino().Core()
        has_bf16 = "BF16" in self._core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        super().__init__(precision, threads, has_bf16=has_bf16)
        self._model = self._core.read_model(path)

    def _compute(self, images: np.ndarray) -> np.ndarray:
        images = np.require(images, requirements=["C", "W"])
        if len(images) < 2 * self.threads:
            infer = self._single.infer
            return np.concatenate([infer(image[None], share_inputs=True)[0] for image in images])
        results: dict[int, np.ndarray] = {}
        size = min(self.piece_size(images), -(-len(images) // self.threads))
        starts = range(0, len(images), size)
        try:
            for start in starts:
                piece = images[start : start + size]
                self._queue.start_async(piece, (results, start), share_inputs=True)
        finally:
            self._queue.wait_all()
        return np.concatenate([results[start] for start in starts])

    @cached_property
    def _single(self) -> Any:
        model = self._model.clone()
        model.reshape([1, *list(model.input().partial_shape)[1:]])
        return self._compile(model, streams=1).create_infer_request()

    @cached_property
    def _queue(self) -> Any:
        compiled = self._compile(self._model, streams=self.threads)
        queue = openvino().AsyncInferQueue(compiled, 2 * self.threads)
        queue.set_callback(_keep)
        return queue

    def _compile(self, model: Any, streams: int) -> Any:
        settings = {
            # Left to itself, OpenVINO picks bf16 or fp16 wherever the processor has them.
            "INFERENCE_PRECISION_HINT": "bf16" if self.precision == "bf16" else "f32",
            "INFERENCE_NUM_THREADS": self.threads,
            "NUM_STREAMS": streams,
            # Two pinned processes would share the first cores and leave the others idle.
            "ENABLE_CPU_PINNING": False,
        }
        return self._core.compile_model(model, "CPU", settings)


def _keep(request: Any, place: tuple[dict[int, np.ndarray], int]) -> None:
    results, start = place
    results[start] = request.get_output_tensor().data.copy()


class PaddleRuntime(Runtime):
    """With oneDNN, where Paddle's build has it."""

    name = "Paddle Inference"

    def __init__(self, models: list[list[Path]], precision: Precision, threads: int) -> None:
        require("paddle")
        import paddle.inference

        has_bf16 = paddle.base.core.supports_bfloat16_fast_performance()
        super().__init__(precision, threads, has_bf16=has_bf16)
        before_3 = paddle.__version__.startswith("2.")
        files = models[-1 if before_3 else 0]
        if before_3 and files[0].suffix == ".json":
            raise UserError(f"{files[0]} needs Paddle 3, but this is Paddle {paddle.__version__}")
        config = paddle.inference.Config(*map(str, files))
        config.disable_gpu()
        config.disable_glog_info()
        config.set_cpu_math_library_num_threads(threads)
        if paddle.base.core.is_compiled_with_mkldnn():
            config.enable_mkldnn()
            # In Paddle 3.3 the first of these fails wherever it applies, and the second crashes.
            config.delete_pass("conv_concat_activation_onednn_fuse_pass")
            if b"leaky_relu" in files[0].read_bytes():
                config.delete_pass("conv_activation_onednn_fuse_pass")
            if self.precision == "bf16":
                config.enable_mkldnn_bfloat16()
                if not before_3:  # Paddle 3 fails to run a Paddle 2 graph in bf16 the old way.
                    config.enable_new_executor()
                    config.enable_new_ir()
        self._predictor = predictor = paddle.inference.create_predictor(config)
        self._input = predictor.get_input_handle(predictor.get_input_names()[0])
        self._output = predictor.get_output_names()[0]
        self._has_run = False
        self._worker = ThreadPoolExecutor(1, "paddle")

    def _compute(self, images: np.ndarray) -> np.ndarray:
        """Paddle keeps a reordered copy of the weights for each thread and batch size it meets.

        So one worker stands in for all threads but the main one, and pieces are powers of two.
        """
        if threading.current_thread() is threading.main_thread():
            return self._in_pieces(images)
        return self._worker.submit(self._in_pieces, images).result()

    def _in_pieces(self, images: np.ndarray) -> np.ndarray:
        limit, results = self.piece_size(images) * self.threads, []
        while len(images):
            size = 1 << (min(len(images), limit).bit_length() - 1)
            results.append(self._run(images[:size]))
            images = images[size:]
        return np.concatenate(results)

    def _run(self, images: np.ndarray) -> np.ndarray:
        self._input.copy_from_cpu(np.ascontiguousarray(images))
        with nullcontext() if self._has_run else _output_diverted():
            self._predictor.run()
        self._has_run = True
        return self._predictor.get_output_handle(self._output).copy_to_cpu()


@contextmanager
def _output_diverted() -> Iterator[None]:
    """On its first run Paddle 3.3 prints a line for each `mean`, which would land among answers."""
    with _DIVERTING:
        output = os.dup(1)
        os.dup2(2, 1)
        try:
            yield
        finally:
            os.dup2(output, 1)
            os.close(output)
