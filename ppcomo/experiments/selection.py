"""An experiment's configs, as the command line narrows and changes them."""

from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from ppcomo.blueprints.registry import MODELS
from ppcomo.config import Config, load_config
from ppcomo.config.layers import find_config, parse_override, shipped_folder
from ppcomo.config.yaml_text import read_yaml
from ppcomo.experiments.definition import Entry, as_overrides
from ppcomo.utils.errors import UserError, suggest


def small_scale() -> tuple[str, ...]:
    """What cifar100_small changes in the paper's recipe."""
    changes = read_yaml(find_config("quick_start/cifar100_small", shipped_folder()))
    del changes["_base_"]
    return as_overrides(changes)


def select_configs(
    entries: Sequence[Entry],
    overrides: Sequence[str] = (),
    models: Sequence[str] = (),
    datasets: Sequence[str] = (),
) -> list[Config]:
    """The chosen entries' configs. An `Arch` override goes to the networks that have the option."""
    loaded = [(entry, load_config(entry.config, entry.overrides)) for entry in entries]
    loaded = _matching(loaded, models, "model", _model_names)
    loaded = _matching(loaded, datasets, "data set", _dataset_names)
    if not overrides:
        return [config for _, config in loaded]
    known = {f"Arch.{key}" for _, config in loaded for key in _options(config)}
    configs = []
    for entry, config in loaded:
        foreign = known - {f"Arch.{key}" for key in _options(config)}
        fitting = [it for it in overrides if parse_override(it)[0] not in foreign]
        configs.append(load_config(entry.config, [*entry.overrides, *fitting]))
    return configs


def _options(config: Config) -> list[str]:
    return list(MODELS[config.Arch.name].options.model_fields)


def _model_names(_: Path, config: Config) -> list[str]:
    return [config.Arch.name, config.Arch.name.removesuffix("_COMO")]


def _dataset_names(path: Path, config: Config) -> list[str]:
    return [config.split("Train").dataset.name, path.stem]


def _matching(
    loaded: list[tuple[Entry, Config]],
    patterns: Sequence[str],
    kind: str,
    names_of: Callable[[Path, Config], list[str]],
) -> list[tuple[Entry, Config]]:
    if not patterns:
        return loaded
    names = [names_of(entry.config, config) for entry, config in loaded]
    chosen: set[int] = set()
    for pattern in [piece.strip() for given in patterns for piece in given.split(",") if piece]:
        hits = {
            index
            for index, its_names in enumerate(names)
            if any(fnmatchcase(name.lower(), pattern.lower()) for name in its_names)
        }
        if not hits:
            hint = suggest(pattern, [its_names[0] for its_names in names])
            raise UserError(f"this experiment has no {kind} {pattern}. {hint}")
        chosen |= hits
    return [loaded[index] for index in sorted(chosen)]
