"""Configs: YAML files, `_base_` and `-o` in; a validated `Config` out."""

from collections.abc import Sequence
from pathlib import Path

from ppcomo.config.layers import apply_overrides, find_config, read_layers
from ppcomo.config.schema import Config
from ppcomo.errors import UserError
from ppcomo.settings import validate

__all__ = ["Config", "load_config"]


def load_config(
    name: str | Path, overrides: Sequence[str] = (), *, training: bool = True
) -> Config:
    """The config in a file, or shipped under `name`, after `Key.path=value` overrides."""
    path = find_config(str(name), Path())
    tree = read_layers(path)
    if "runs" in tree:
        raise UserError(f"{name} is an experiment, not a config. Run `ppcomo reproduce {name}`.")
    if path.name == "config.yaml" and path.with_name("train.log").exists():
        # A run folder that was moved or copied must not write to where it came from.
        overrides = [f"Global.output_dir={path.parent}", *overrides]
        if not training:  # The weights that the run started from are not its result.
            overrides = ["Global.pretrained_model=None", "Global.checkpoints=None", *overrides]
    apply_overrides(tree, overrides)
    return validate(Config, tree, source=str(name)).with_default_transforms()
