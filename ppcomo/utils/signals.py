"""Ctrl-C, SIGTERM and Windows' Ctrl-Break as a request to stop at the next step."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ppcomo.utils.errors import RunError

_SIGNALS = {signal.SIGINT, signal.SIGTERM, getattr(signal, "SIGBREAK", signal.SIGTERM)}


class Stopped(RunError):
    """The run was asked to stop, and saved its place."""


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """An event that the signals set, in place of ending the process."""
    requested = threading.Event()
    signals = _SIGNALS if threading.current_thread() is threading.main_thread() else ()
    earlier = {number: signal.signal(number, lambda *_: requested.set()) for number in signals}
    try:
        yield requested
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
