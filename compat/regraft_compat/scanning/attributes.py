"""An attribute of a value that the scanner knows."""

import ast
import re
from dataclasses import replace

from regraft_compat.scanning import anchors, upstream_calls
from regraft_compat.scanning.guards import Guard, Unreadable, both, is_open
from regraft_compat.scanning.state import State, has_attribute, present, upstream_bases
from regraft_compat.scanning.values import (
    Flag,
    Imported,
    LocalClass,
    LocalFunction,
    LocalInstance,
    NamesOf,
    Role,
    Switched,
    Thing,
    Upstream,
    Value,
    VersionOf,
    just,
    only,
    things,
    union,
)
from regraft_compat.symbols import syntax

_NUMBERS = {"major": 0, "minor": 1, "micro": 2}
_ONLY_TENSORS_HAVE = {"shape", "size", "tolist", "cuda", "cpu", "numel", "squeeze", "unsqueeze", "dim"}
_ONLY_DICTS_HAVE = {"input_ids", "attention_mask", "keys", "items", "values"}


def read(state: State, owner: Value, name: str, node: ast.AST, role: Role | None = "read") -> Value:
    """Without a role, it is not recorded as a use."""
    options = _doubted(owner, state.optional)
    return union((guard, _of_one(state, thing, name, guard, node, role)) for guard, thing in options)


def _doubted(owner: Value, is_conditional: bool) -> Value:
    """The test that chose an object's class may also decide whether this line runs."""
    classes = {thing.symbol for thing in things(owner, Upstream) if thing.instance}
    if len(classes) < 2 and not (classes and is_conditional and len(owner) == 1):
        return owner
    doubt = both(*(Unreadable(symbol.partition(".")[0]) for symbol in sorted(classes)))
    return tuple((both(guard, doubt) if is_open(guard) else guard, thing) for guard, thing in owner)


def _of_one(state: State, thing: Thing, name: str, guard: Guard, node: ast.AST, role: Role | None) -> Value:
    if isinstance(thing, Imported):
        return state.resolved(just(Imported(f"{thing.dotted}.{name}")))
    if isinstance(thing, LocalClass):
        return _bound(thing.known.get(name, ()), None)
    if isinstance(thing, LocalInstance):
        local, bases, alone = upstream_bases(thing.cls)
        if owner := next((cls for cls in local[thing.is_super :] if name in cls.known), None):
            return _bound(owner.known[name], just(LocalInstance(thing.cls)))
        if any(name in cls.members for cls in local[thing.is_super :]) or not alone:
            return ()
        instances = union((taken, just(Upstream(base.symbol, instance=True))) for taken, base in bases)
        # An override runs only where its base has the method, unless the project calls it.
        with state.changed(optional=state.optional or (thing.is_super and name == state.function)):
            return read(state, union([(guard, instances)]), name, node, role)
    if isinstance(thing, VersionOf):
        return just(thing.numbers(_NUMBERS[name], _NUMBERS[name] + 1) if name in _NUMBERS else thing)
    if isinstance(thing, NamesOf):
        return just(thing)
    if isinstance(thing, Switched) and name in _ONLY_TENSORS_HAVE | _ONLY_DICTS_HAVE:
        upstream_calls.use_as(state, just(thing), name in _ONLY_DICTS_HAVE, state.locate(node))
    if isinstance(thing, Flag):  # a match that is taken for granted
        anchors.require(state, thing.guard, node)
    if isinstance(thing, Upstream) and name == "__code__":
        return just(NamesOf(thing.symbol, parameters=True))
    if not isinstance(thing, Upstream) or thing.via_instance or name in thing.given:
        return ()
    if name == "__version__" and "." not in thing.symbol:
        return just(VersionOf(thing.symbol))
    if name in ("__dataclass_fields__", "__dict__", "__annotations__"):
        return just(NamesOf(thing.symbol, parameters=False))
    if name.startswith("__") and name != "__init__" and name != "__post_init__":
        return ()
    found = Upstream(f"{thing.symbol}.{name}", via_instance=thing.instance, parses=thing.parses)
    if role == "monkeypatch" and name == "__init__":
        state.program.wrapped.add(thing.symbol)
    elif role and name != "__init__":
        claim = has_attribute(found)
        if role == "monkeypatch" and found.symbol in state.probed:
            guard = both(guard, claim)
        if thing.instance and role == "read":
            role = "setting" if thing.is_args else "member"
        state.record(claim, role, node, both(guard, present(thing.symbol)))
    if thing.instance and name == "args" and (config := _config_of(thing.symbol)):
        return just(Upstream(config, instance=True, is_args=True))
    return just(found)


def _bound(member: Value, instance: Value | None) -> Value:
    function = only(member)
    if not isinstance(function, LocalFunction):
        return member
    decorators = set(map(syntax.last_name, function.node.decorator_list))
    if decorators & {"property", "cached_property"}:
        return ()
    if "classmethod" in decorators:
        return just(replace(function, this=()))
    return member if "staticmethod" in decorators else just(replace(function, this=instance))


def _config_of(trainer: str) -> str | None:
    if named := re.fullmatch(r"(trl(?:\.experimental\.\w+)?)[\w.]*\.(\w+)Trainer", trainer):
        return f"{named[1]}.{named[2]}Config"
    named = re.fullmatch(r"transformers[\w.]*\.(Seq2Seq|)Trainer", trainer)
    return f"transformers.{named[1]}TrainingArguments" if named else None
