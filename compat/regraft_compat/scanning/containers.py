"""A project's lists and dicts: tables of edits, registries of functions, and keywords gathered for a call."""

from collections.abc import Iterable
from dataclasses import replace

from regraft_compat.scanning.values import (
    Constant,
    Items,
    LocalFunction,
    Table,
    Thing,
    Value,
    just,
    only,
    text_of,
    things,
)

_READS = ("get", "items", "keys", "values", "copy")


def items_of(value: Value) -> list[Value] | None:
    """What iterating over it gives, as far as that is known."""
    thing = only(value)
    if isinstance(thing, Items):
        return [*thing.values]
    if isinstance(thing, Table):
        return [key for key, _ in thing.entries]
    return [*thing.parts] if isinstance(thing, Constant) and isinstance(thing.value, tuple) else None


def functions_in(value: Value) -> list[LocalFunction]:
    return [
        function for item in (value, *(items_of(value) or ())) for function in things(item, LocalFunction)
    ]


def table_of(keywords: Iterable[tuple[str, Value]]) -> Table:
    return Table([(just(Constant(name)), value) for name, value in keywords])


def keywords_in(value: Value) -> dict[str, Value]:
    """Those that it is sure to hold."""
    tables = [
        {name: held for key, held in thing.entries if (name := text_of(key))}
        if isinstance(thing, Table) and not thing.escaped
        else {}
        for _, thing in value
    ]
    shared = (name for name in tables[0] if all(name in table for table in tables)) if tables else ()
    return {
        name: tables[0][name] if all(t[name] == tables[0][name] for t in tables) else () for name in shared
    }


def escaped(value: Value) -> Value:
    return tuple(
        (g, replace(thing, escaped=True) if isinstance(thing, Table) else thing) for g, thing in value
    )


def changed(value: Value, added: Iterable[tuple[Value, Value]] = (), removed: Value = ()) -> Value:
    """A new table, so that a change in one branch does not show in the other."""
    added = [*added]
    gone = {only(removed), *(only(key) for key, _ in added)}

    def change(table: Table) -> Table:
        return replace(
            table, entries=[entry for entry in table.entries if only(entry[0]) not in gone] + added
        )

    return tuple((guard, change(thing) if isinstance(thing, Table) else thing) for guard, thing in value)


def after_method(table: Value, name: str, arguments: list[Value], keywords: dict[str, Value]) -> Value:
    """What a variable holds once this method of its dict has been called."""
    if name == "setdefault" and arguments[1:] and isinstance(only(arguments[1]), Constant | None):
        return changed(table, [(arguments[0], ())]) if text_of(arguments[0]) else table
    if name in _READS or name == "setdefault":
        return table
    if name == "pop" and arguments and text_of(arguments[0]):
        return changed(table, removed=arguments[0])
    if name == "update":
        given = (keywords_in(arguments[0]) if arguments else {}) | keywords
        return changed(table, table_of(given.items()).entries)
    return escaped(table)


def lookup(container: Thing | None, key: Value, adds_list: bool = False) -> Value:
    index = only(key)
    if isinstance(container, Table) and index is not None:
        found = next((held for each, held in reversed(container.entries) if only(each) == index), None)
        if found is None and (adds_list or container.makes_lists):
            container.entries.append((key, found := just(Items([]))))
        return found or ()
    items = items_of(just(container)) if container and not isinstance(container, Table) else None
    if items and isinstance(index, Constant) and type(index.value) is int and index.value < len(items):
        return items[index.value]
    return ()


def method(container: Items | Table, name: str, arguments: list[Value]) -> Value:
    first = arguments[0] if arguments else ()
    if isinstance(container, Items):
        if name in ("append", "add", "insert"):
            container.values.extend(filter(None, arguments[-1:]))
        elif name == "extend":
            container.values.extend(items_of(first) or ())
        return ()
    if name in ("get", "pop", "setdefault"):
        default = only(arguments[1]) if arguments[1:] else None
        return lookup(container, first, name == "setdefault" and isinstance(default, Items))
    if name == "items":
        return just(Items([just(Items([key, held])) for key, held in container.entries]))
    if name in ("keys", "values"):
        return just(Items([entry[name == "values"] for entry in container.entries]))
    return just(replace(container, entries=[*container.entries])) if name == "copy" else ()


def builtin(name: str, arguments: list[Value]) -> Value:
    if name == "defaultdict":
        return just(Table([], makes_lists=True))
    columns = [items_of(argument) for argument in arguments]
    if not columns or columns[0] is None:
        return ()
    if name == "enumerate":
        return just(Items([just(Items([(), item])) for item in columns[0]]))
    if name == "zip":
        return just(Items([just(Items([*row])) for row in zip(*(c or () for c in columns), strict=False)]))
    return just(Items(columns[0])) if name in ("sorted", "reversed") else ()
