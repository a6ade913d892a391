"""Functions that a project files under a name, to be applied later to the source of that name.

The loop that applies them often builds its names at run time, so it cannot be followed. Each function is
tried instead with every parameter standing for that source, or for the name of the method in hand.
"""

import re
from collections.abc import Iterable
from dataclasses import replace

from regraft_compat.claims.loose_anchors import LooseAnchor
from regraft_compat.scanning import containers, following
from regraft_compat.scanning.guards import Guard, Named, atoms, substitute
from regraft_compat.scanning.state import State
from regraft_compat.scanning.values import LocalFunction, SourceOf, Value, just

_NAME = re.compile(r"[A-Za-z_][\w.]*")
_MOST_PARAMETERS = 4


def register(state: State, keys: Iterable[str | None], filed: Value) -> None:
    functions = [] if state.is_indirect else containers.functions_in(filed)
    for place in filter(_NAME.fullmatch, filter(None, keys if functions else ())):
        for function in functions:
            _try(state, function, place)


def _try(state: State, function: LocalFunction, place: str) -> None:
    parameters = following.parameter_names(function.node.args)
    if not 0 < len(parameters) <= _MOST_PARAMETERS:
        return
    source = just(SourceOf("", edited=True, place=place))
    uses, *_ = following.run(state, function, dict.fromkeys(parameters, source))
    for use in uses:
        if isinstance(use.claim, LooseAnchor):
            names = sorted({atom.function for atom in atoms(use.guard) if isinstance(atom, Named)})
            chosen = tuple(name for name in names if _if_named(use.guard, name) is not False)
            claim = replace(use.claim, functions=chosen if _if_named(use.guard, "") is False else ())
            guard = substitute(use.guard, lambda atom: None if isinstance(atom, Named) else atom)
            state.record(claim, use.role, use.where, guard)


def _if_named(guard: Guard, name: str) -> Guard:
    return substitute(guard, lambda atom: atom.function == name if isinstance(atom, Named) else atom)
