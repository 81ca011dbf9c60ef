"""Experiment files, and the configs that one stands for."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, model_validator

from ppcomo.config.layers import apply_overrides, find_config, shipped_folder
from ppcomo.config.yaml_text import read_yaml
from ppcomo.experiments.finisher import FINISHERS, Finisher
from ppcomo.experiments.identity import flatten
from ppcomo.utils.components import Named
from ppcomo.utils.errors import UserError, suggest
from ppcomo.utils.settings import Settings, Whole, key_error, validate

MAX_RUNS = 2000
MAX_NESTING = 4
_ONE_OR_MANY = BeforeValidator(lambda given: given if isinstance(given, list) else [given])
Names = Annotated[list[str], Field(min_length=1), _ONE_OR_MANY]
Seeds = Annotated[list[Whole], Field(min_length=1), _ONE_OR_MANY]


class Group(Settings):
    """Each of `models` under each of `configs`; or else all of another `experiment`."""

    configs: Names = Field(default_factory=lambda: ["base/cifar100"])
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
    seeds: Seeds = Field(default_factory=lambda: [0])
    skip_missing_data: bool = False
    """Leave out the data sets that are not at hand, rather than download them."""
    finish: Annotated[Finisher, Named(FINISHERS)]


@dataclass(frozen=True)
class Entry:
    """One training, as `ppcomo train` would be told of it."""

    config: Path
    overrides: tuple[str, ...]


def shipped_experiments() -> dict[str, Path]:
    return {path.stem: path for path in sorted((shipped_folder() / "experiments").glob("*.yaml"))}


def find_experiment(name: str, folder: Path) -> Path:
    if (path := folder / Path(name).expanduser()).is_file():
        return path
    shipped = shipped_experiments()
    wanted = Path(name).as_posix().removeprefix("configs/experiments/").removesuffix(".yaml")
    if wanted not in shipped:
        raise UserError(f"{name} is not an experiment, nor a file. {suggest(wanted, shipped)}")
    return shipped[wanted]


def is_own_key(override: str) -> bool:
    """Whether `-o` sets a key of the experiment, not one of its runs' configs."""
    return override.partition("=")[0].partition(".")[0].strip() in Experiment.model_fields


def load_experiment(path: Path, overrides: Sequence[str] = ()) -> Experiment:
    tree = read_yaml(path)
    if not isinstance(tree, dict) or "runs" not in tree:
        raise UserError(f"{path} should list its trainings under `runs:`; see docs/reproduce.md")
    _spell_out_finish(tree)
    apply_overrides(tree, overrides)
    _spell_out_finish(tree)
    return validate(Experiment, tree, source=str(path))


def _spell_out_finish(tree: dict[str, Any]) -> None:
    finish = tree.get("finish") or {}
    settings = finish if isinstance(finish, dict) else {"name": finish}
    tree["finish"] = {"name": "Report", **settings}


def as_overrides(settings: dict[str, Any]) -> tuple[str, ...]:
    return tuple(
        f"{key}={value if isinstance(value, str) else json.dumps(value, default=str)}"
        for key, value in flatten(settings).items()
    )


def entries(experiment: Experiment, path: Path, seeds: Sequence[int] = ()) -> list[Entry]:
    """The trainings in order: a whole seed before the next, so that pairs are complete early."""
    found: dict[Entry, None] = {}
    for count, entry in enumerate(_expand(experiment, (path,), seeds), start=1):
        found[entry] = None
        if count > MAX_RUNS:
            raise UserError(f"{path} asks for more than {MAX_RUNS:,} runs")
    return list(found)


def _expand(
    experiment: Experiment, chain: tuple[Path, ...], seeds: Sequence[int]
) -> Iterator[Entry]:
    if len(chain) > MAX_NESTING:
        raise UserError(f"experiments include each other more than {MAX_NESTING} deep: {chain[-1]}")
    folder = chain[-1].parent
    for turn, seed in enumerate(seeds or experiment.seeds):
        for group in experiment.runs:
            settings = as_overrides(group.set)
            if group.experiment is None:
                for config in group.configs:
                    path = find_config(config.replace("\\", "/"), folder)
                    for name in [[f"Arch.name={model}"] for model in group.models or ()] or [[]]:
                        yield Entry(path, (*name, f"Global.seed={seed}", *settings))
            elif turn == 0:  # It comes whole, with its own seeds.
                path = find_experiment(group.experiment, folder)
                for entry in _expand(load_experiment(path), (*chain, path), seeds):
                    yield Entry(entry.config, (*entry.overrides, *settings))
