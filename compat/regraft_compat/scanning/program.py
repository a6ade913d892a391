"""What the files of one project share while they are scanned."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from regraft_compat.claims.loose_anchors import LooseAnchor
from regraft_compat.claims.names import Anchor
from regraft_compat.scanning.guards import Unreadable, both
from regraft_compat.scanning.reach import Mentions
from regraft_compat.scanning.values import Use

_MOST_STEPS = 2000  # calls followed and turns of loops, for one statement


@dataclass
class Program:
    mentions: Mentions = field(default_factory=Mentions)
    reads_source: bool = False  # it calls `inspect.getsource` somewhere
    called_by_mixins: set[str] = field(default_factory=set)  # on `self`, so perhaps on any class
    wrapped: set[str] = field(default_factory=set)  # classes whose constructor it replaces
    _steps: int = 0

    def may_go_on(self, is_outermost: bool) -> bool:
        self._steps = 0 if is_outermost else self._steps + 1
        return self._steps < _MOST_STEPS

    def finished(self, uses: Sequence[Use]) -> list[Use]:
        """Once every file has been read."""
        narrowed = map(self.mentions.narrowed, self._with_packages([*map(self._in_context, uses)]))
        return [use for use in narrowed if use.guard is not False]

    def _in_context(self, use: Use) -> Use:
        if use.role == "call" and use.claim.symbol in self.wrapped:
            return replace(use, guard=both(use.guard, Unreadable(use.claim.module)))
        is_called = use.role == "override" and use.claim.symbol.rpartition(".")[2] in self.called_by_mixins
        return replace(use, role="extension") if is_called else use

    def _with_packages(self, uses: Sequence[Use]) -> Iterator[Use]:
        """A rewriter whose source was not traced may be for any package that the project uses."""
        modules = sorted({use.claim.module for use in uses} - {""}) if self.reads_source else []
        traced = {use.where for use in uses if isinstance(use.claim, Anchor)}
        for use in uses:
            if not isinstance(use.claim, LooseAnchor):
                yield use
            elif use.where not in traced:
                yield from (replace(use, claim=replace(use.claim, symbol=module)) for module in modules)
