"""The keys that PaddleClas's configs put in `Arch`, beside a network's own options."""

import logging
from collections.abc import Mapping
from typing import Any

from ppcomo.utils.settings import INHERITED, key_error

log = logging.getLogger(__name__)

NEUTRAL = {
    "data_format": "NCHW",
    "input_image_channel": 3,
    "use_ssld": False,
    "use_sync_bn": False,
    "infer_add_softmax": True,
}
"""Each is accepted at the one value that describes our networks."""
NO_WEIGHTS = (
    "asks for published weights, and there are none of our networks. Set it to False, or to the "
    "path of a weights file; a plain network's are expanded into its COMO variant."
)


def without_neutral(options: Mapping[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in options.items() if k not in NEUTRAL or v != NEUTRAL[k]}


def with_our_arch(tree: Any) -> Any:
    """The config with `Arch.pretrained` as `Global.pretrained_model`, which wins over it."""
    if not isinstance(tree, Mapping) or not isinstance(tree.get("Arch"), Mapping):
        return tree
    arch, settings = without_neutral(tree["Arch"]), tree.get("Global") or {}
    pretrained = arch.pop("pretrained", None)
    if pretrained and isinstance(settings, Mapping) and not settings.get("pretrained_model"):
        if pretrained is not True:
            settings = {**settings, "pretrained_model": pretrained}
        elif "pretrained" in arch.get(INHERITED, ()):
            log.warning("Arch.pretrained is left behind with the network that it was set for")
        else:
            raise key_error("Arch.pretrained", NO_WEIGHTS)
    return {**tree, "Arch": arch, "Global": settings}
