"""The layers of a Paddle or a PyTorch model, and looking into them while it runs."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from ppcomo.utils.frameworks import framework_name

_ADD_HOOK = {"paddle": "register_forward_post_hook", "torch": "register_forward_hook"}


def named_layers(model: Any, *, include_self: bool = False) -> dict[str, Any]:
    """The model's own name is ''."""
    layers = model.named_modules() if framework_name(model) == "torch" else model.named_sublayers()
    return ({"": model} if include_self else {}) | {name: it for name, it in layers if name}


@contextmanager
def forward_hooks(layers: Mapping[str, Any], hook: Callable[..., Any]) -> Iterator[None]:
    """Call `hook(name, layer, inputs, output)` after each layer. A result replaces the output."""
    with ExitStack() as stack:
        for name, layer in layers.items():
            add_hook = getattr(layer, _ADD_HOOK[framework_name(layer)])
            stack.callback(add_hook(partial(hook, name)).remove)
        yield
