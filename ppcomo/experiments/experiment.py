"""An experiment file, and the configs that it stands for."""

import json
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import islice, product
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, model_validator

from ppcomo.blueprints.registry import MODELS
from ppcomo.config import Config, load_config
from ppcomo.config.layers import apply_overrides, find_config, parse_override, shipped_folder
from ppcomo.config.yaml_text import read_yaml
from ppcomo.experiments.finisher import FINISHERS, Finisher
from ppcomo.experiments.variants import dataset, family, flatten
from ppcomo.utils.errors import UserError, suggest
from ppcomo.utils.registry import Named
from ppcomo.utils.settings import Settings, Whole, key_error, validate

MAX_RUNS = 2000
MAX_NESTING = 4
_ONE_OR_MANY = BeforeValidator(lambda given: given if isinstance(given, list) else [given])
Names = Annotated[list[str], Field(min_length=1), _ONE_OR_MANY]
Entry = tuple[Path, tuple[str, ...]]
"""One training, as `ppcomo train` would be told of it: a config file and overrides."""


class Group(Settings):
    """Each of `models` under each of `configs`; or else all of another `experiment`."""

    configs: Names = Field(default=["base/cifar100"])
    models: Names | None = None
    set: dict[str, Any] = Field(default_factory=dict)
    experiment: str | None = None

    @model_validator(mode="after")
    def _one_kind(self) -> "Group":
        if self.experiment and self.model_fields_set & {"configs", "models"}:
            raise key_error("experiment", "brings its own `configs` and `models`")
        return self


class Experiment(Settings):
    runs: Annotated[list[Group], Field(min_length=1)]
    seeds: Annotated[list[Whole], Field(min_length=1), _ONE_OR_MANY] = Field(default=[0])
    skip_missing_data: bool = False
    """Leave out the data sets that are not at hand, rather than download them."""
    finish: Annotated[Finisher, Named(FINISHERS)]


def find_experiment(name: str, folder: Path = Path()) -> Path:
    """The file `name` in `folder`, else the shipped experiment of that name."""
    if (path := folder / Path(name).expanduser()).is_file():
        return path
    shipped = {it.stem: it for it in sorted((shipped_folder() / "experiments").glob("*.yaml"))}
    wanted = Path(name).as_posix().removeprefix("configs/experiments/").removesuffix(".yaml")
    if wanted not in shipped:
        raise UserError(f"{name} is not an experiment, nor a file. {suggest(wanted, shipped)}")
    return shipped[wanted]


def load_experiment(path: Path, overrides: Sequence[str] = ()) -> Experiment:
    """Of the `overrides`, it takes those that set its own keys."""
    tree = read_yaml(path)
    if not isinstance(tree, dict) or "runs" not in tree:
        raise UserError(f"{path} should list its trainings under `runs:`; see docs/reproduce.md")
    tree["finish"] = _spelled_out(tree.get("finish"))
    apply_overrides(tree, filter(_is_own_key, overrides))
    return validate(Experiment, tree | {"finish": _spelled_out(tree["finish"])}, source=str(path))


def _spelled_out(finish: Any) -> dict[str, Any]:
    return {"name": "Report"} | finish if isinstance(finish, dict) else {"name": finish or "Report"}


def _is_own_key(override: str) -> bool:
    return parse_override(override)[0].partition(".")[0] in Experiment.model_fields


def load_configs(
    path: Path,
    overrides: Sequence[str] = (),
    seeds: Sequence[int] = (),
    models: Sequence[str] = (),
    datasets: Sequence[str] = (),
) -> list[Config]:
    """The experiment's configs, as the command line narrows and changes them."""
    entries = list(islice(_entries(load_experiment(path, overrides), [path], seeds), MAX_RUNS + 1))
    if len(entries) > MAX_RUNS:
        raise UserError(f"{path} asks for more than {MAX_RUNS:,} runs")
    configs = {entry: load_config(*entry) for entry in dict.fromkeys(entries)}
    names = {entry: [config.Arch.name, family(config)] for entry, config in configs.items()}
    chosen = _matching(names, models, "model")
    names = {entry: [dataset(configs[entry]), entry[0].stem] for entry in chosen}
    chosen = _matching(names, datasets, "data set")

    # An `Arch` override goes only to the networks that have the option.
    options = {entry: MODELS[configs[entry].Arch.name].options.model_fields for entry in chosen}
    known = {key for its in options.values() for key in its}
    changes = [it for it in overrides if not _is_own_key(it)]
    for entry in chosen if changes else ():
        foreign = tuple(f"Arch.{key}." for key in known - options[entry].keys())
        fitting = [it for it in changes if not f"{parse_override(it)[0]}.".startswith(foreign)]
        configs[entry] = load_config(entry[0], [*entry[1], *fitting])
    return [configs[entry] for entry in chosen]


def _entries(experiment: Experiment, chain: list[Path], seeds: Sequence[int]) -> Iterator[Entry]:
    """A whole seed comes before the next, so that pairs are complete early."""
    if len(chain) > MAX_NESTING:
        raise UserError(f"experiments include each other more than {MAX_NESTING} deep: {chain[-1]}")
    folder = chain[-1].parent
    for (turn, seed), group in product(enumerate(seeds or experiment.seeds), experiment.runs):
        settings = _as_overrides(group.set)
        if group.experiment is None:
            names = [[f"Arch.name={model}"] for model in group.models or ()] or [[]]
            for config, name in product(group.configs, names):
                path = find_config(config.replace("\\", "/"), folder)
                yield path, (*name, f"Global.seed={seed}", *settings)
        elif turn == 0:  # It comes whole, with its own seeds.
            inner = find_experiment(group.experiment, folder)
            for path, overrides in _entries(load_experiment(inner), [*chain, inner], seeds):
                yield path, (*overrides, *settings)


def _matching(names: dict[Entry, list[str]], patterns: Sequence[str], kind: str) -> list[Entry]:
    """The entries that have a name which one of the patterns matches; all, without patterns."""
    chosen = set()
    for pattern in [piece.strip() for given in patterns for piece in given.split(",") if piece]:
        hits = {it for it in names for n in names[it] if fnmatchcase(n.lower(), pattern.lower())}
        if not hits:
            hint = suggest(pattern, [its[0] for its in names.values()])
            raise UserError(f"this experiment has no {kind} {pattern}. {hint}")
        chosen |= hits
    return [entry for entry in names if entry in chosen or not patterns]


def small_scale() -> list[str]:
    """What cifar100_small changes in the paper's recipe, as overrides."""
    changes = read_yaml(find_config("quick_start/cifar100_small", shipped_folder()))
    del changes["_base_"]
    return _as_overrides(changes)


def _as_overrides(settings: dict[str, Any]) -> list[str]:
    return [
        f"{key}={value if isinstance(value, str) else json.dumps(value, default=str)}"
        for key, value in flatten(settings).items()
    ]
