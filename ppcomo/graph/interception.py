"""Hands each of Paddle's eager operations to a listener, while a block of code runs.

Paddle has no hook for this. But every operation ends in one of its C functions, which Python finds
by name: in `_C_ops`, on `Tensor`, or in a module that imported it. Those names are pointed at
wrappers for the length of the block. The wrappers do nothing in other threads.
"""

import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import paddle
from paddle import Tensor
from paddle.autograd import PyLayer
from paddle.base import core

Listener = Callable[[str, Callable[..., Any], tuple, dict[str, Any]], Any]
"""Takes an operation's name, its function and its arguments, and returns its result."""

_READ_NO_DATA = {"is_dist", "is_dense", "is_sparse", "is_selected_rows", "element_size"}
_PROPERTIES = ("data", "grad", "grad_fn", "is_leaf", "place", "strides")
_ENGINE = ("run_backward", "run_partial_grad", "_run_custom_op", "jit_function_call")
_NEVER_CALLED = ("paddle.base.libpaddle.eager.ops", "paddle.base.libpaddle.pir", "paddle._pir_ops")

_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)
_lock = threading.Lock()
_blocks: list[Listener] = []


@contextmanager
def intercepting(listener: Listener) -> Iterator[None]:
    """What the listener itself calls is not intercepted."""
    with _lock:
        if not _blocks:
            if not all(theirs.items() <= scope.items() for scope, theirs, _ in _functions()):
                _functions.cache_clear()  # Someone has assigned to one of the names.
            _point(at_wrappers=True)
        _blocks.append(listener)
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
        with _lock:
            _blocks.remove(listener)
            if not _blocks:
                _point(at_wrappers=False)


def is_intercepting() -> bool:
    return _listener.get() is not None


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors among an operation's arguments or results."""
    if isinstance(value, dict):
        value = list(value.values())
    found = []
    for item in value if isinstance(value, (list, tuple)) else [value]:
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, (list, tuple, dict)):
            found += tensors_in(item)
    return found


def _point(at_wrappers: bool) -> None:
    for scope, theirs, ours in _functions():
        scope.update(ours if at_wrappers else theirs)
    for owner, name, theirs, ours in _methods():
        if vars(owner).get(name, theirs) is (theirs if at_wrappers else ours):
            setattr(owner, name, ours if at_wrappers else theirs)


def _wrap(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(*arguments: Any, **options: Any) -> Any:
        listener = _listener.get()
        if listener is None:
            return function(*arguments, **options)
        token = _listener.set(None)
        try:
            return listener(name, function, arguments, options)
        finally:
            _listener.reset(token)

    return wrapper


@cache
def _functions() -> list[tuple[dict[str, Any], dict[str, Any], dict[str, Any]]]:
    """Each module's names, with the C functions among them and their wrappers."""
    sources = [
        ("legacy.", vars(paddle._legacy_C_ops).values()),
        ("", vars(paddle._C_ops).values()),
        ("", [getattr(core.eager, name, None) for name in _ENGINE]),
    ]
    wrappers = {
        id(it): _wrap(prefix + it.__name__, it)
        for prefix, functions in sources
        for it in functions
        if inspect.isbuiltin(it)
    }
    found = []
    for title, module in list(sys.modules.items()):
        if inspect.ismodule(module) and not title.startswith(_NEVER_CALLED):
            scope = vars(module)
            if theirs := {name: it for name, it in scope.copy().items() if id(it) in wrappers}:
                found.append((scope, theirs, {k: wrappers[id(it)] for k, it in theirs.items()}))
    return found


@cache
def _methods() -> list[tuple[type, str, Any, Any]]:
    """A class, a name in it, what that stands for, and its wrapper."""
    found: list[tuple[type, str, Any, Any]] = []
    for name, it in vars(Tensor).items():
        if name in _PROPERTIES:
            found.append(
                (Tensor, name, it, property(_wrap(name, it.__get__), _wrap(name, it.__set__)))
            )
        elif type(it) is type(list.copy) and name not in _READ_NO_DATA:
            found.append((Tensor, name, it, _wrap(name, it)))
    apply = inspect.getattr_static(PyLayer, "apply")
    wrapper = _wrap(
        "PyLayer", lambda cls, *given, **named: apply.__get__(None, cls)(*given, **named)
    )
    return [*found, (PyLayer, "apply", apply, classmethod(wrapper))]
