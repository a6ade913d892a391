"""What became of each patch that was asked for."""

from collections.abc import Callable
from typing import Literal

State = Literal["applied", "not needed", "refused", "disabled", "not applied"]

outcomes: dict[str, tuple[State, str]] = {}  # by name, with the reason
waiting: dict[str, Callable[[], object]] = {}  # for the release trial, each with the call that applies it


def is_applied(name: str) -> bool:
    return name in outcomes and outcomes[name][0] == "applied"


def is_refused(name: str) -> bool:
    return name in outcomes and outcomes[name][0] == "refused"
