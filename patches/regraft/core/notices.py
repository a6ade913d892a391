"""What happened at run time, kept for `report()`. Nothing falls back in silence."""

import logging
import os
from collections import Counter, defaultdict

logger = logging.getLogger("regraft")

notes: defaultdict[str, dict[str, None]] = defaultdict(dict)  # by patch, in order, without repeats
counts: defaultdict[str, Counter[str]] = defaultdict(Counter)  # by patch
announced: set[str] = set()  # the patches that the user was told are refused
_STRICT = "(an error because REGRAFT_STRICT is set: unset it to go on)"


class RegraftError(RuntimeError):
    """A refusal or a fallback under REGRAFT_STRICT=1."""


def is_set(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() not in ("", "0", "false", "no", "off")


def strict() -> bool:
    return is_set("REGRAFT_STRICT")


def note(patch: str, text: str) -> None:
    """Record a fact that needs no action."""
    notes[patch][text] = None


def warn(patch: str, text: str) -> None:
    """Record a fact, and tell the user the first time."""
    if text not in notes[patch]:
        logger.warning("regraft: %s: %s", patch, text)
    note(patch, text)


def fallback(patch: str, text: str) -> None:
    """Report that stock or slower code runs where the fast path was expected."""
    if strict():
        note(patch, text)
        raise RegraftError(f"{patch}: {text} {_STRICT}")
    warn(patch, text)


def announce(text: str) -> None:
    """Like `fallback`, for one cause that affects several patches. Each records its own details."""
    if strict():
        raise RegraftError(f"{text} {_STRICT}")
    logger.warning("regraft: %s", text)


def count(patch: str, event: str, times: int = 1) -> None:
    counts[patch][event] += times


def clear() -> None:
    notes.clear()
    counts.clear()
    announced.clear()
