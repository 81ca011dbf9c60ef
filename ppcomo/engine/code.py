"""The user's own code that a run depends on. A run of other code is another run."""

import sys
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from pydantic import BaseModel

from ppcomo.blueprints.registry import MODELS
from ppcomo.config import Config
from ppcomo.utils import user_code

OPERATOR = Path(__file__).parents[1] / "arch/como.py"
"""The file of ours that researchers edit in place."""
OPERATOR_AS_SHIPPED = "04baef47342165ab"
_NETWORK_PACKAGES = ("ppcomo.arch", "ppcomo.torch_arch", "ppcomo.blueprints")


def code_of(config: Config) -> dict[str, str]:
    """Each file's digest, by its name. An imported file that the run doesn't use is left out."""
    return network_code(config) | _imported(_components(config))


def network_code(config: Config) -> dict[str, str]:
    """The part of it that shapes the network."""
    code = _imported(chain([MODELS[config.Arch.name].make.__module__], _patches()))
    is_como = config.Arch.name.endswith("_COMO")
    if is_como and (digest := user_code.digest(OPERATOR)) != OPERATOR_AS_SHIPPED:
        code["arch/como.py"] = digest
    return code


def changed_files(before: dict[str, str], now: dict[str, str]) -> list[str]:
    differing = set(before.values()) ^ set(now.values())
    return sorted({name for name, it in [*before.items(), *now.items()] if it in differing})


def _imported(modules: Iterable[str]) -> dict[str, str]:
    used = set(modules) if user_code.sources else set()
    files = (its.values() for its in user_code.sources.values() if used & its.keys())
    return dict(chain.from_iterable(files))


def _components(value: object) -> Iterator[str]:
    """The modules that define the config's sections and components."""
    if isinstance(value, BaseModel):
        yield type(value).__module__
        value = [item for _, item in value]
    for item in value if isinstance(value, list) else ():
        yield from _components(item)


def _patches() -> Iterator[str]:
    """The modules that define what the networks' modules and classes now hold."""
    for name, module in list(sys.modules.items()):
        for member in vars(module).values() if name.startswith(_NETWORK_PACKAGES) else ():
            inner = vars(member).values() if isinstance(member, type) else ()
            yield from (str(getattr(it, "__module__", "")) for it in (member, *inner))
