"""Which of Paddle and PyTorch is installed, and the order in which they must load."""

import importlib
import importlib.util
import platform
import sys
from contextlib import suppress
from typing import Literal

from ppcomo.utils.errors import UserError, suggest

FrameworkName = Literal["paddle", "torch"]
FRAMEWORKS = "paddle", "torch"
_INSTALL = {
    "paddle": "PaddlePaddle is not installed. Install ppcomo's `cpu` or `gpu` extra",
    "torch": "PyTorch is not installed. Install ppcomo's `torch` extra",
}


def is_installed(name: str) -> bool:
    return importlib.util.find_spec(name) is not None


def require(name: str) -> None:
    if name not in FRAMEWORKS:
        raise UserError(f"{name} is not a backend. {suggest(name, FRAMEWORKS)}")
    if not is_installed(name):
        raise UserError(f"{_INSTALL[name]}.")
    load_torch_first(needed=name == "torch")


def load_torch_first(needed: bool = False) -> None:
    """On Windows, PyTorch's DLLs fail to load once Paddle's are in the process."""
    if platform.system() != "Windows":
        return
    from importlib import metadata

    if "paddle" not in sys.modules:
        # Paddle's GPU build fails after PyTorch in its turn, so it comes second only of need.
        if not needed and not any(metadata.distributions(name="paddlepaddle-gpu")):
            with suppress(ImportError, OSError):
                importlib.import_module("torch")
    elif needed:
        try:
            importlib.import_module("torch")
        except OSError as error:
            raise UserError(
                f"on Windows, PyTorch can't be loaded after Paddle ({error}). In your own code, "
                "import torch first. Weights in .pdparams or .safetensors need no PyTorch."
            ) from None


def framework_name(model: object) -> str:
    """Whose model this is, told from its base classes."""
    for base in type(model).__mro__:
        if (name := base.__module__.partition(".")[0]) in FRAMEWORKS:
            return name
    raise UserError(f"expected a paddle.nn.Layer or a torch.nn.Module, not {type(model).__name__}")
