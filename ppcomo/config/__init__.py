"""Configs: YAML files, `_base_` and `-o` in; a validated `Config` out."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ppcomo.config.layers import apply_overrides, find_config, parse_override, read_layers
from ppcomo.config.schema import Config
from ppcomo.utils.errors import UserError
from ppcomo.utils.settings import validate

__all__ = ["Config", "load_config", "stored_config"]
_SHAPING_TRANSFORMS = {"Global.image_shape", "Global.eval_shape", "Global.transforms"}


def load_config(
    name: str | Path, overrides: Sequence[str] = (), *, training: bool = True
) -> Config:
    """The config in a file, or shipped under `name`, after `Key.path=value` overrides."""
    path = find_config(str(name), Path())
    tree = read_layers(path)
    if "runs" in tree:
        raise UserError(f"{name} is an experiment, not a config. Run `ppcomo reproduce {name}`.")
    given = {parse_override(override)[0] for override in overrides}
    if path.name == "config.yaml" and path.with_name("train.log").exists():
        tree = _from_format_1(tree)
        if training and "Global.data_dir" in given:  # Other data has its own range.
            overrides = ["Global.pixel_levels=None", *overrides]
        if given & _SHAPING_TRANSFORMS:
            _unlist_default_transforms(tree, str(name))
        # A run folder that was moved or copied must not write to where it came from.
        overrides = [f"Global.output_dir={path.parent}", *overrides]
        if not training:  # The weights that the run started from are not its result.
            overrides = ["Global.pretrained_model=None", "Global.checkpoints=None", *overrides]
    apply_overrides(tree, overrides)
    if not training and "Global.image_shape" in given and "Global.eval_shape" not in given:
        # Only this asks for another size than the weights': a file's is just what it trains at.
        tree["Global"]["eval_shape"] = tree["Global"]["image_shape"]
    return validate(Config, tree, source=str(name)).with_default_transforms()


def stored_config(tree: dict[str, Any]) -> Config:
    """The config in a checkpoint."""
    return validate(Config, _from_format_1(tree), "the checkpoint's config")


def _unlist_default_transforms(tree: dict[str, Any], source: str) -> None:
    config = validate(Config, tree, source)
    for name, split in config.DataLoader:
        if split and config.has_default_transforms(name):
            tree["DataLoader"][name]["dataset"]["transform_ops"] = None


def _from_format_1(tree: dict[str, Any]) -> dict[str, Any]:
    """A stored config, with the settings that it lacks at the values that it was trained with."""
    settings = tree.get("Global")
    if not isinstance(settings, dict) or "precise_bn" in settings:
        return tree
    then = {"transforms": "crop_and_flip", "precise_bn": False, "mirror_head": False}
    ema = tree.get("EMA")
    return tree | {
        "Global": then | settings,
        "EMA": {"warmup": False} | ema if isinstance(ema, dict) else ema,
    }
