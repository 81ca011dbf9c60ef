"""Parts that a config picks by name: data sets, transforms, schedules, optimisers, losses."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from pydantic import GetCoreSchemaHandler
from pydantic_core import CoreSchema, core_schema

from ppcomo.utils.errors import UserError
from ppcomo.utils.registry import Registry
from ppcomo.utils.settings import Settings, key_error

C = TypeVar("C", bound="Component")


class Component(Settings):
    """Its class name is its name in a config, and its fields are its settings."""

    @property
    def name(self) -> str:
        return type(self).__name__


class Components(Registry[type[Component]]):
    def register(self, component: type[C]) -> type[C]:
        self.add(component.__name__, component)
        return component


class CheckedComponents(Components):
    """Refuses to hand out a registered class whose own logic the engine would never call."""

    def __init__(self, kind: str, home: str, runs: Callable[[type], bool], rule: str) -> None:
        super().__init__(kind, home)
        self._runs, self._rule = runs, rule

    def __getitem__(self, name: str) -> type[Component]:
        if not self._runs(component := super().__getitem__(name)):
            raise UserError(f"{name} is registered, but this {self.kind} can't run: {self._rule}")
        return component


class Named:
    """Annotates a field that is written `{name: Cosine, learning_rate: 0.1}`."""

    def __init__(self, components: Components) -> None:
        self.components = components

    def read(self, given: Any) -> Component:
        if not isinstance(given, Mapping) or given.get("name") is None:
            raise ValueError(f"needs a `name`, one of: {', '.join(self.components.entries)}")
        try:
            component = self.components[str(given["name"])]
        except UserError as error:
            raise key_error("name", str(error)) from None
        return component.model_validate({k: v for k, v in given.items() if k != "name"})

    def write(self, component: Component) -> dict[str, Any]:
        return {"name": component.name, **component.model_dump(mode="json")}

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
