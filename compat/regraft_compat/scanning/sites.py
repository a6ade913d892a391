"""One call in a project, with what is known of its arguments."""

import ast
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from regraft_compat.scanning.state import State
from regraft_compat.scanning.values import Location, Value


class Reader(Protocol):
    """What the code for calls asks of `Expressions`."""

    state: State
    run: Callable[[list[ast.stmt]], bool] | None

    def value(self, node: ast.AST | None, unpacked: int | None = None) -> Value: ...
    def peek(self, node: ast.expr, runs: bool = False) -> Value: ...


@dataclass
class CallSite:
    node: ast.Call
    arguments: list[Value] = field(default_factory=list)  # the positional ones, up to the first `*`
    keywords: dict[str, Location] = field(default_factory=dict)
    values: dict[str, Value] = field(default_factory=dict)  # of the keywords
    spread: bool = False
    unpacked: int | None = None
    decorates: bool = False

    def only_keywords(self, without: frozenset[str] = frozenset()) -> "CallSite":
        kept = {name: at for name, at in self.keywords.items() if name not in without}
        return CallSite(self.node, [], kept, self.values, spread=True)
