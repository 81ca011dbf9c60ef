"""Paddle Inference on the CPU, with oneDNN where Paddle's build has it."""

import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
import paddle
from paddle import inference

from ppcomo.deploy.manifest import Precision
from ppcomo.deploy.runtimes.base import Runtime
from ppcomo.utils.errors import UserError

_DIVERTING = threading.Lock()


class PaddleRuntime(Runtime):
    name = "Paddle Inference"

    def __init__(self, models: list[list[Path]], precision: Precision, threads: int) -> None:
        has_bf16 = paddle.base.core.supports_bfloat16_fast_performance()
        super().__init__(precision, threads, has_bf16=has_bf16)
        before_3 = paddle.__version__.startswith("2.")
        files = models[-1 if before_3 else 0]
        if before_3 and files[0].suffix == ".json":
            raise UserError(f"{files[0]} needs Paddle 3, but this is Paddle {paddle.__version__}")
        config = inference.Config(*map(str, files))
        config.disable_gpu()
        config.disable_glog_info()
        config.set_cpu_math_library_num_threads(threads)
        if paddle.base.core.is_compiled_with_mkldnn():
            config.enable_mkldnn()
            if self.precision == "bf16":
                config.enable_mkldnn_bfloat16()
                if not before_3:  # Paddle 3 fails to run a Paddle 2 graph in bf16 the old way.
                    config.enable_new_executor()
                    config.enable_new_ir()
        self._predictor = predictor = inference.create_predictor(config)
        self._input = predictor.get_input_handle(predictor.get_input_names()[0])
        self._output = predictor.get_output_names()[0]
        self._has_run = False
        self._deputy = ThreadPoolExecutor(1, "paddle")

    def __call__(self, images: np.ndarray) -> np.ndarray:
        """Paddle keeps a reordered copy of the weights for each thread and batch size it meets.

        So one deputy stands in for all threads but the main one, and pieces are powers of two.
        """
        if threading.current_thread() is threading.main_thread():
            return self._in_pieces(images)
        return self._deputy.submit(self._in_pieces, images).result()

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
