"""Parts that a config picks by name: networks, data sets, transforms, losses and so on."""

import importlib
import pkgutil
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from pydantic import GetCoreSchemaHandler
from pydantic_core import CoreSchema, core_schema

from ppcomo.utils.errors import UserError, suggest
from ppcomo.utils.settings import Settings, key_error


class Registry[T]:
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
        first = name in self._entries and self._origins.get(name)
        if first and (first == origin or first[0] != module):
            raise UserError(f"the {self.kind} {name} is already registered; choose another name")
        self._entries[name], self._origins[name] = entry, origin

    def __getitem__(self, name: str) -> T:
        if name not in self.entries:
            hint = f"{suggest(name, self.entries)} One of your own needs --import FILE."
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


class Component(Settings):
    """Its class name is its name in a config, and its fields are its settings."""

    @property
    def name(self) -> str:
        return type(self).__name__


class Components(Registry[type[Component]]):
    """A registered class is a `base` that defines one of the methods `hooks`, if any are named."""

    def __init__(
        self, kind: str, home: str, base: type = Component, hooks: Sequence[str] = ()
    ) -> None:
        super().__init__(kind, home)
        self._base, self._hooks = base, hooks

    def register[C: Component](self, component: type[C]) -> type[C]:
        name = f"the {self.kind} {component.__name__}"
        if not (isinstance(component, type) and issubclass(component, self._base)):
            raise UserError(f"{name} should be a subclass of {self._base.__name__}")
        own = [it for it in component.__mro__ if it is component or not _is_ours(it)]
        methods = {method for it in own for method in vars(it)}
        if self._hooks and ("forward" in methods or methods.isdisjoint(self._hooks)):
            hooks = " or ".join(f"`{hook}`" for hook in self._hooks)
            raise UserError(f"{name} would never run: it should define {hooks}, and no `forward`")
        self.add(component.__name__, component, component.__module__)
        return component


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith("ppcomo.")


class Named:
    """Annotates a field that is written `{name: Cosine, learning_rate: 0.1}`, or just `ReLU`."""

    def __init__(self, components: Components) -> None:
        self.components = components

    def read(self, given: Any) -> Component:
        if isinstance(given, Component):
            given = self.write(given)
        if isinstance(given, str):
            given = {"name": given}
        if not isinstance(given, Mapping) or given.get("name") is None:
            raise ValueError(f"needs a `name`, one of: {', '.join(self.components.entries)}")
        try:
            component = self.components[str(given["name"])]
        except UserError as error:
            raise key_error("name", str(error)) from None
        return component.model_validate({k: v for k, v in given.items() if k != "name"})

    def write(self, component: Component) -> Any:
        settings = component.model_dump(mode="json")
        return {"name": component.name, **settings} if settings else component.name

    def __get_pydantic_core_schema__(self, _: Any, __: GetCoreSchemaHandler) -> CoreSchema:
        writer = core_schema.plain_serializer_function_ser_schema(self.write)
        return core_schema.no_info_plain_validator_function(self.read, serialization=writer)


class Listed(Named):
    """Annotates an item of a list, written `- RandFlipImage: {flip_code: 1}`."""

    def read(self, given: Any) -> Component:
        if isinstance(given, str):
            given = {given: None}
        if not isinstance(given, Mapping) or len(given) != 1:
            raise ValueError(f"should name one {self.components.kind}, with its settings indented")
        [(name, settings)] = given.items()
        return self.components[str(name)].model_validate({} if settings is None else settings)

    def write(self, component: Component) -> dict[str, Any]:
        return {component.name: component.model_dump(mode="json")}
