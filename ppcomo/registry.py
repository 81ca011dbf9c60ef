"""Name -> factory, for every kind of component."""

import importlib
import pkgutil
from typing import Generic, TypeVar

from ppcomo.errors import UserError, suggest

T = TypeVar("T")


class Registry(Generic[T]):
    """The components of one kind. Those in `home`, a module or a package, load on first use."""

    def __init__(self, kind: str, home: str) -> None:
        self.kind = kind
        self._home: str | None = home
        self._entries: dict[str, T] = {}

    def add(self, name: str, entry: T) -> None:
        if name in self._entries:
            raise UserError(f"the {self.kind} {name} is already registered; choose another name")
        self._entries[name] = entry

    def __getitem__(self, name: str) -> T:
        if name not in self.entries:
            raise UserError(f"{name} is not a known {self.kind}. {suggest(name, self.entries)}")
        return self._entries[name]

    @property
    def entries(self) -> dict[str, T]:
        if home := self._home:
            self._home = None
            folders = getattr(importlib.import_module(home), "__path__", [])
            for module in pkgutil.iter_modules(folders):
                importlib.import_module(f"{home}.{module.name}")
        return self._entries
