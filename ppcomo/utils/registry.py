"""Name -> factory, for every kind of component."""

import importlib
import inspect
import pkgutil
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
        self._origins: dict[str, dict[str, Any]] = {}

    def add(self, name: str, entry: T) -> None:
        origin = _running_module()
        if name in self._entries and not _is_retry(self._origins[name], origin):
            raise UserError(f"the {self.kind} {name} is already registered; choose another name")
        self._entries[name], self._origins[name] = entry, origin

    def __getitem__(self, name: str) -> T:
        if name not in self.entries:
            raise UserError(f"{name} is not a known {self.kind}. {suggest(name, self.entries)}")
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


def _running_module() -> dict[str, Any]:
    """The globals of the innermost module whose body is running."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return frame.f_globals if frame else {}


def _is_retry(first: dict[str, Any], second: dict[str, Any]) -> bool:
    """Whether these are two runs of one module, as Python makes after an import has failed."""
    same_file = "__file__" in first and first["__file__"] == second.get("__file__")
    return same_file and first is not second
