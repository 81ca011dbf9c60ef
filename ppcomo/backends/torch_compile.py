"""Whether the training step is compiled."""

import logging

import torch

from ppcomo.utils.errors import UserError

log = logging.getLogger(__name__)


def should_compile(to_static: bool | None, device: torch.device) -> bool:
    """As `Global.to_static` says; by default, on a GPU where that works."""
    if not (device.type == "cuda" if to_static is None else to_static):
        return False
    if (reason := _why_compiling_fails(device)) is None:
        return True
    if to_static:
        raise UserError(
            f"Global.to_static is true, but torch.compile doesn't work here ({reason}). "
            "To train without it, add -o Global.to_static=false."
        )
    log.warning("Training eagerly, since torch.compile doesn't work here (%s)", reason)
    return False


def _why_compiling_fails(device: torch.device) -> str | None:
    """One small kernel shows whatever is missing: Triton, a C compiler, a recent card or Python."""
    try:
        # A cached graph would prove nothing about this machine.
        trial = torch.compile(lambda x: x * x + 1, options={"fx_graph_cache": False})
        trial(torch.ones(8, device=device))
    except Exception as error:
        cause = getattr(error, "inner_exception", error)
        return " ".join([f"{type(cause).__name__}:", *str(cause).strip().splitlines()[:1]])
    return None
