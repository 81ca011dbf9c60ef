"""ResNets saved by torchvision, timm and PaddleClas, under our names."""

import re
from collections.abc import Callable, Collection

from ppcomo.utils.errors import UserError
from ppcomo.weights.formats import WeightsFile
from ppcomo.weights.layout import Arrays

Rules = dict[str, str | Callable[[re.Match[str]], str]]

_PADDLECLAS_KEY = "blocks.0.conv0.conv.weight"
"""Tells its ResNets from ours, whose stems have the same keys."""
_TORCHVISION: Rules = {
    r"(conv|bn)1\.": r"stem.0.\1.",
    r"layer(\d\.\d+)\.(conv|bn)(\d)\.": lambda m: f"stage{m[1]}.body.{int(m[3]) - 1}.{m[2]}.",
    r"layer(\d\.\d+)\.downsample\.0\.": r"stage\1.shortcut.conv.",
    r"layer(\d\.\d+)\.downsample\.1\.": r"stage\1.shortcut.bn.",
    r"fc\.": "head.fc.",
}


def under_our_names(file: WeightsFile, model_keys: Collection[str]) -> Arrays:
    """Keys that have no counterpart keep their names, for the check of keys to report."""
    if "stem.0.conv.weight" not in model_keys or _PADDLECLAS_KEY in model_keys:
        return file.arrays
    if "layer1.0.conv1.weight" in file.arrays:
        return _renamed(file.arrays, _TORCHVISION)
    if _PADDLECLAS_KEY in file.arrays:
        return _renamed(file.arrays, _paddleclas_rules(file))
    return file.arrays


def _paddleclas_rules(file: WeightsFile) -> Rules:
    if "stem.1.conv.weight" in file.arrays:
        raise UserError(f"{file.path} is a ResNet_vd of PaddleClas, with another stem than ours")
    if "blocks.0.conv2.conv.weight" not in file.arrays:
        raise UserError(
            f"{file.path} is PaddleClas's ResNet18 or ResNet34. Its first block has a projection "
            "shortcut (blocks.0.short), which ours lacks, so it is another network."
        )
    # PaddleClas numbers blocks through the network. Each stage starts with a projection.
    places: dict[str, str] = {}
    stage = index = 0
    while f"blocks.{len(places)}.conv0.conv.weight" in file.arrays:
        starts_stage = f"blocks.{len(places)}.short.conv.weight" in file.arrays
        stage, index = (stage + 1, 0) if starts_stage else (stage, index + 1)
        places[str(len(places))] = f"stage{stage}.{index}"
    return {
        r"blocks\.(\d+)\.conv(\d)\.": lambda m: f"{places.get(m[1])}.body.{m[2]}.",
        r"blocks\.(\d+)\.short\.": lambda m: f"{places.get(m[1])}.shortcut.",
        r"fc\.": "head.fc.",
    }


def _renamed(arrays: Arrays, rules: Rules) -> Arrays:
    def rename(key: str) -> str:
        for pattern, replacement in rules.items():
            key = re.sub(f"^{pattern}", replacement, key)
        return key

    return {rename(key): array for key, array in arrays.items()}
