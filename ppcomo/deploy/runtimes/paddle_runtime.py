"""Paddle Inference on the CPU, with oneDNN where Paddle's build has it."""

from pathlib import Path

import numpy as np
import paddle
from paddle import inference

from ppcomo.deploy.manifest import Precision
from ppcomo.deploy.runtimes.base import Runtime
from ppcomo.errors import UserError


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
        self._predictor = predictor = inference.create_predictor(config)
        self._input = predictor.get_input_handle(predictor.get_input_names()[0])
        self._output = predictor.get_output_names()[0]

    def __call__(self, images: np.ndarray) -> np.ndarray:
        self._input.copy_from_cpu(np.ascontiguousarray(images))
        self._predictor.run()
        return self._predictor.get_output_handle(self._output).copy_to_cpu()
