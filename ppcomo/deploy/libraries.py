"""The one door to the libraries of the `deploy` extra. Imported plainly, two report home."""

import importlib
import os
import sys
from functools import cache
from typing import Any

from ppcomo.utils.errors import UserError
from ppcomo.utils.frameworks import is_installed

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
