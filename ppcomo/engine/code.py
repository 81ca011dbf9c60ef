"""The user's own code that a run depends on. A run of other code is another run."""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import is_dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from ppcomo.blueprints.registry import MODELS
from ppcomo.config import Config
from ppcomo.utils import user_code

PACKAGE = Path(__file__).parents[1]
OPERATOR_AS_SHIPPED = {
    "arch/como.py": "ad202e2ce0e3fb5c",
    "blueprints/combinations.py": "0b31a8958ccb92e6",
}
"""The files of ours that researchers edit in place, and their digests."""
_NETWORK_PACKAGES = ("ppcomo.arch", "ppcomo.torch_arch", "ppcomo.blueprints")


def code_of(config: Config) -> dict[str, str]:
    """Each file's digest, by its name. An imported file that the run doesn't use is left out."""
    return network_code(config) | _imported(_modules(config))


def network_code(config: Config) -> dict[str, str]:
    """The part of it that shapes the network."""
    model = MODELS[config.Arch.name]
    options = model.options.model_validate(config.Arch.model_extra)
    code = _imported(chain(_modules([model.make, options]), _patches()))
    for name, shipped in OPERATOR_AS_SHIPPED.items() if config.Arch.name.endswith("_COMO") else ():
        if (digest := user_code.digest(PACKAGE / name)) != shipped:
            code[name] = digest
    return code


def changed_files(before: dict[str, str], now: dict[str, str]) -> list[str]:
    differing = set(before.values()) ^ set(now.values())
    return sorted({name for name, it in [*before.items(), *now.items()] if it in differing})


def _imported(modules: Iterable[str]) -> dict[str, str]:
    used = set(modules) if user_code.sources else set()
    files = (its.values() for its in user_code.sources.values() if used & its.keys())
    return dict(chain.from_iterable(files))


def _modules(value: Any) -> Iterator[str]:
    """The modules that define a function or a component, and whatever that is made of."""
    yield str(getattr(value, "__module__", ""))
    if isinstance(value, BaseModel) or is_dataclass(value):
        value = list(vars(value).values())
    elif isinstance(value, partial):
        value = [value.func, *value.args, *value.keywords.values()]
    for item in value if isinstance(value, list) else ():
        yield from _modules(item)


def _patches() -> Iterator[str]:
    """The modules that define what the networks' modules and classes now hold."""
    for name, module in list(sys.modules.items()):
        for member in vars(module).values() if name.startswith(_NETWORK_PACKAGES) else ():
            inner = vars(member).values() if isinstance(member, type) else ()
            yield from (str(getattr(it, "__module__", "")) for it in (member, *inner))
