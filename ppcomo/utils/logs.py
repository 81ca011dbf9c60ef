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
def _handled_by(handler: logging.Handler) -> Iterator[None]:
    handler.setFormatter(_FORMAT)
    logger = logging.getLogger("ppcomo")
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        with suppress(OSError):
            handler.close()


def logging_to_console() -> AbstractContextManager[None]:
    return _handled_by(_AboveProgressBars())


def logging_to(path: Path) -> AbstractContextManager[None]:
    return _handled_by(_LogFile(path, encoding="utf-8", errors="backslashreplace"))
