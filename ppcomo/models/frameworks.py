"""The one door to `arch` and `torch_arch` for code that serves both frameworks."""

from typing import Any, Protocol, cast

from ppcomo.utils.frameworks import framework_name, require


class Framework(Protocol):
    """What `arch` and `torch_arch` both offer. Arrays are numpy's, in Paddle's names and layout."""

    def build(self, part: Any) -> Any: ...
    def get_weights(self, model: Any) -> dict[str, Any]: ...
    def set_weights(self, model: Any, weights: dict[str, Any]) -> None: ...
    def trace(self, model: Any, images: Any) -> dict[str, Any]: ...
    def como_layers(self, model: Any) -> dict[str, tuple[int, int]]: ...


def framework(name: str) -> Framework:
    require(name)
    if name == "torch":
        from ppcomo import torch_arch

        return cast(Framework, torch_arch)
    from ppcomo import arch

    return cast(Framework, arch)


def framework_of(model: object) -> Framework:
    return framework(framework_name(model))
