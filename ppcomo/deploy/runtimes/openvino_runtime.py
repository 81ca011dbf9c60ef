"""OpenVINO on the CPU, in two set-ups that are compiled when first needed.

A few images are computed in turn, each by all threads. A batch is dealt out in pieces, each to one
thread: nobody waits at the end of every layer, and a piece's maps stay in the cache.
"""

from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from ppcomo.deploy.libraries import openvino
from ppcomo.deploy.manifest import Precision
from ppcomo.deploy.runtimes.base import Runtime


class OpenVinoRuntime(Runtime):
    name = "OpenVINO"

    def __init__(self, path: Path, precision: Precision, threads: int) -> None:
        self._core = openvino().Core()
        has_bf16 = "BF16" in self._core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        super().__init__(precision, threads, has_bf16=has_bf16)
        self._model = self._core.read_model(path)

    def __call__(self, images: np.ndarray) -> np.ndarray:
        images = np.require(images, requirements=["C", "W"])
        if len(images) < 2 * self.threads:
            infer = partial(self._single.infer, share_inputs=True)
            return np.concatenate([infer(image[None])[0] for image in images])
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
