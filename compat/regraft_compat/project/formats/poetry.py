"""Poetry's tables. poetry-core reads the ranges, and is imported only for a project that has some."""

from collections.abc import Iterator
from typing import Any

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from regraft_compat.project.declarations import Declarations, Keys, Line
from regraft_compat.project.formats.tree import Tree
from regraft_compat.sources.settings import Location, Settings
from regraft_compat.versions import alternatives, either, public_range

_POETRY = ("tool", "poetry")


def read(tree: Tree, found: Declarations) -> tuple[list[Line], dict[str, list[Line]]]:
    """The main requirements, and those of each group."""
    sources = _sources(tree, found)
    tables: dict[str, Keys] = {"dev": (*_POETRY, "dev-dependencies")}
    tables |= {name: (*_POETRY, "group", name, "dependencies") for name in tree.get(dict, *_POETRY, "group")}
    main = [*_table(tree, found, (*_POETRY, "dependencies"), sources)]
    found.python = found.python or either(line.specifier for line in main if line.name == "python")
    groups = {name: [*_table(tree, found, keys, sources)] for name, keys in tables.items()}
    return [line for line in main if line.name != "python"], {
        n: lines for n, lines in groups.items() if lines
    }


def range_of(constraint: str) -> str:
    """Raises ValueError if it is not valid."""
    from poetry.core.constraints.version import parse_constraint

    parsed = parse_constraint(constraint.strip() or "*")
    if parsed.is_empty():
        raise ValueError(constraint)
    # poetry-core prints a constraint as specifiers, but an exact version without its operator.
    parts = [f"=={part}" if part[0].isdigit() else part for part in alternatives(str(parsed)) if part != "*"]
    return either(public_range(SpecifierSet(part)) or "" for part in parts)


def _table(tree: Tree, found: Declarations, table: Keys, sources: dict[str, Location]) -> Iterator[Line]:
    for written in tree.get(dict, *table):
        name = canonicalize_name(written)
        for keys in tree.each(*table, written):
            entry = tree.get(object, *keys)
            more: dict[str, Any] = entry if isinstance(entry, dict) else {}
            spot = (*keys, "version") if entry is more else keys
            try:
                specifier, marker = range_of(tree.get(str, *spot)), _marker(more)
            except ValueError:
                tree.fail(keys, "has a constraint that is not valid")
            if url := _url(tree, more):
                found.note_url(name, url, tree.file)
            if location := sources.get(str(more.get("source")).lower()):
                found.indexes = found.indexes.over(Settings(pinned=((name, location),)))
            extras = tuple(map(str, tree.get(list, *keys, "extras"))) if more else ()
            yield Line(name, specifier, tree.file, spot, marker, extras, url, poetry=True)


def _marker(entry: dict[str, Any]) -> str:
    from packaging.markers import Marker
    from poetry.core.constraints.version import parse_constraint
    from poetry.core.packages.utils.utils import create_nested_marker

    parts = [entry.get("markers"), entry.get("platform") and f"sys_platform == '{entry['platform']}'"]
    parts.append(create_nested_marker("python_version", parse_constraint(str(entry.get("python", "*")))))
    text = " and ".join(f"({part})" for part in parts if part)
    return text and str(Marker(text))


def _url(tree: Tree, entry: dict[str, Any]) -> str:
    if "git" in entry:
        return f"git+{entry['git']}" + "".join(f"@{entry[k]}" for k in ("rev", "tag", "branch") if k in entry)
    if "path" in entry:
        return (tree.file.parent / str(entry["path"])).resolve().as_uri()
    return str(entry.get("url", ""))


def _sources(tree: Tree, found: Declarations) -> dict[str, Location]:
    sources = {}
    for keys in tree.each(*_POETRY, "source"):
        name, url, priority = (tree.get(str, *keys, key) for key in ("name", "url", "priority"))
        if url:  # the default index is named without one
            sources[name.lower()] = location = Location.of(
                url, tree.file.parent, login=f"POETRY_HTTP_BASIC_{name}"
            )
            if priority in ("", "primary", "default"):
                found.indexes = found.indexes.over(Settings(preferred=(location,)))
            elif priority != "explicit":
                found.indexes = found.indexes.over(Settings(extra=(location,)))
    return sources
