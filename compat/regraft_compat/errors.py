"""The two ways in which a question goes unanswered, and the exit statuses."""

import difflib
from collections.abc import Iterable
from enum import IntEnum


class Exit(IntEnum):
    HOLDS = 0
    BROKEN = 1
    BAD_USAGE = 2
    UNDETERMINED = 3

    @property
    def word(self) -> str:
        return self.name.capitalize()


class BadUsage(Exception):
    """An argument or the configuration is wrong."""


class Unavailable(Exception):
    """Something could not be fetched or read. Trying again may help, so this is never cached."""


def nearest_hint(word: str, valid: Iterable[str], cutoff: float = 0.6) -> str:
    matches = difflib.get_close_matches(word, sorted(valid), 1, cutoff)
    return f"; the nearest is {matches[0]}" if matches else ""
