"""Where the log goes: standard error, and a run's train.log."""

import logging
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

_FORMAT = logging.Formatter("[%(asctime)s] ppcomo %(levelname)s: %(message)s", "%Y/%m/%d %H:%M:%S")


class _AboveProgressBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        with suppress(OSError):  # A closed terminal must not end a step halfway.
            tqdm.write(self.format(record), file=sys.stderr)


class _LogFile(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk is reported once, by the save that meets it."""


@contextmanager
def showing_info() -> Iterator[None]:
    """Unless the user has given ppcomo's log a level of its own."""
    logger = logging.getLogger("ppcomo")
    level = logger.level
    logger.setLevel(level or logging.INFO)
    try:
        yield
    finally:
        logger.setLevel(level)


@contextmanager
def _handled_by(handler: logging.Handler) -> Iterator[None]:
    handler.setFormatter(_FORMAT)
    logger = logging.getLogger("ppcomo")
    logger.addHandler(handler)
    try:
        with showing_info():
            yield
    finally:
        logger.removeHandler(handler)
        with suppress(OSError):
            handler.close()


@contextmanager
def logging_to_console() -> Iterator[None]:
    logger = logging.getLogger("ppcomo")
    # Paddle's import gives the root logger a handler, which would repeat every line.
    propagates, logger.propagate = logger.propagate, False
    try:
        with _handled_by(_AboveProgressBars()):
            yield
    finally:
        logger.propagate = propagates


def logging_to(path: Path) -> AbstractContextManager[None]:
    return _handled_by(_LogFile(path, encoding="utf-8", errors="backslashreplace"))
