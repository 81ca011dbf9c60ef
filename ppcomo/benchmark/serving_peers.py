"""The serving runtimes as their manuals set them up, for `ppcomo benchmark serving` to time."""

from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from ppcomo.deploy.runtimes import onnxruntime, openvino

Work = Callable[[], object]


def paddle_inference(files: list[Path], images: np.ndarray, threads: int) -> Work:
    from paddle import inference

    config = inference.Config(*map(str, files))
    config.disable_glog_info()
    config.enable_mkldnn()
    config.set_cpu_math_library_num_threads(threads)
    predictor = inference.create_predictor(config)

    def work() -> np.ndarray:
        predictor.get_input_handle("x").copy_from_cpu(images)
        predictor.run()
        return predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu()

    return work


def open_vino(path: Path, images: np.ndarray, threads: int, precision: str) -> Work:
    """Compiled for this very batch size, which is its fastest for one caller."""
    core = openvino().Core()
    model = core.read_model(path)
    model.reshape(list(images.shape))
    hint = "bf16" if precision == "bf16" else "f32"
    settings = {"INFERENCE_PRECISION_HINT": hint, "INFERENCE_NUM_THREADS": threads}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda: request.infer(images, share_inputs=True)[0]


def onnx_runtime(path: Path, images: np.ndarray, threads: int) -> Work:
    library = onnxruntime()
    options = library.SessionOptions()
    options.intra_op_num_threads = threads
    session = library.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, {"x": images})[0]


def quantise_for_onnx_runtime(source: Path, target: Path, images: np.ndarray) -> None:
    """With its own quantiser, whose models suit it better than ours."""
    onnxruntime()
    from onnxruntime.quantization import QuantType, quantize_static

    batches = iter([{"x": images}])
    reader = SimpleNamespace(get_next=lambda: next(batches, None))
    quantize_static(source, target, reader, per_channel=True, activation_type=QuantType.QUInt8)
