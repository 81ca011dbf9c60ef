"""The failures that the command line shows without a traceback."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """A mistake in a config, an argument or an input file. The message names the cause."""


class RunError(RuntimeError):
    """Work that could not be finished, for a reason that the message gives in full."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest of `choices`, or lists them when none is near."""
    by_lower = {choice.lower(): choice for choice in choices}
    if nearest := difflib.get_close_matches(word.lower(), by_lower, n=1):
        return f"Did you mean {by_lower[nearest[0]]}?"
    return f"Choose from: {', '.join(by_lower.values())}." if by_lower else "It has none."
