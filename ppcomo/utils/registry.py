"""Name -> factory, for every kind of component."""

import importlib
import pkgutil
import sys
from functools import cache
from typing import Any, Generic, TypeVar

from ppcomo.utils.errors import UserError, suggest

T = TypeVar("T")


class Registry(Generic[T]):
    """The components of one kind. Those in `home`, a module or a package, load on first use."""

    def __init__(self, kind: str, home: str) -> None:
        self.kind = kind
        self._home = home
        self._loading = False
        self._entries: dict[str, T] = {}
        self._origins: dict[str, tuple[str, Any]] = {}

    def add(self, name: str, entry: T, module: str) -> None:
        """`module` defines the entry. It may do so again in a new import, as after a failed one."""
        origin = module, sys.modules.get(module)
        first = self._origins.get(name)
        if first and (first == origin or first[0] != module):
            raise UserError(f"the {self.kind} {name} is already registered; choose another name")
        self._entries[name], self._origins[name] = entry, origin

    def __getitem__(self, name: str) -> T:
        if name not in self.entries:
            hint = suggest(name, self.entries)
            hint += "" if hint.endswith("?") else " One of your own needs --import FILE."
            raise UserError(f"{name} is not a known {self.kind}. {hint}")
        return self._entries[name]

    @property
    def entries(self) -> dict[str, T]:
        """Every use imports: that is free for a loaded module, and a broken one fails again."""
        if not self._loading:
            self._loading = True
            try:
                for module in _modules_of(self._home):
                    importlib.import_module(module)
            finally:
                self._loading = False
        return self._entries


@cache
def _modules_of(home: str) -> list[str]:
    folders = getattr(importlib.import_module(home), "__path__", [])
    return [f"{home}.{module.name}" for module in pkgutil.iter_modules(folders)]
