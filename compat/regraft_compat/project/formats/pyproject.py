"""pyproject.toml: dependencies, extras and groups, with what setuptools, uv and Poetry add."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from packaging.utils import canonicalize_name

from regraft_compat.project.declarations import Declarations, Keys, Line, Role, Selection
from regraft_compat.project.files import read_toml
from regraft_compat.project.formats import pip, poetry
from regraft_compat.project.formats.tree import Tree
from regraft_compat.sources.catalog import parse_requirement
from regraft_compat.sources.settings import Settings, from_uv, uv_index
from regraft_compat.sources.urls import printable

_UV, _DYNAMIC = ("tool", "uv"), ("tool", "setuptools", "dynamic")


def read(path: Path, found: Declarations) -> None:
    tree = Tree(path, read_toml(path))
    found.python = tree.get(str, "project", "requires-python")
    base = _listed(tree, found, ("project", "dependencies")) + _dynamic(tree, found, "dependencies")
    # An extra or a group, and the lists that it includes.
    lists: dict[tuple[str, str], list[Line]] = {}
    includes: dict[tuple[str, str], list[tuple[str, str]]] = {}
    for name in tree.get(dict, "project", "optional-dependencies"):
        lists["extra", name] = _listed(tree, found, ("project", "optional-dependencies", name))
    for name in tree.get(dict, *_DYNAMIC, "optional-dependencies"):
        lists["extra", name] = _dynamic(tree, found, "optional-dependencies", name)
    for name, entries in tree.get(dict, "dependency-groups").items():
        lists["group", name] = _listed(tree, found, ("dependency-groups", name))
        tables = (entry for entry in entries if isinstance(entry, dict))
        includes["group", name] = [("group", str(table.get("include-group"))) for table in tables]
    if older := _listed(tree, found, (*_UV, "dev-dependencies")):
        lists["group", "dev"] = lists.get(("group", "dev"), []) + older
    main, groups = poetry.read(tree, found)
    for name, lines in groups.items():
        lists["group", name] = lists.get(("group", name), []) + lines
    bounds = _listed(tree, found, (*_UV, "constraint-dependencies"), "constrains")
    bounds += _listed(tree, found, (*_UV, "override-dependencies"), "overrides")

    own, urls = canonicalize_name(tree.get(str, "project", "name")), _uv_sources(tree, found)

    def select(name: str, lines: list[Line], is_base: bool = False) -> Selection:
        everything = (line for line in base + main + lines + bounds if line.name != own)
        return Selection(
            name, [replace(line, url=urls.get(line.name, line.url)) for line in everything], is_base
        )

    for key, lines in lists.items():
        includes.setdefault(key, [])
        includes[key] += [("extra", extra) for line in lines if line.name == own for extra in line.extras]
    found.selections.append(select("", [], is_base=True))
    by_canonical_name = {(kind, str(canonicalize_name(name))): (kind, name) for kind, name in lists}
    for key in lists:
        reached = [key]
        for each in reached:
            others = (by_canonical_name.get((kind, canonicalize_name(name))) for kind, name in includes[each])
            reached += [other for other in dict.fromkeys(others) if other and other not in reached]
        found.selections.append(select(key[1], [line for each in reached for line in lists[each]]))


def _listed(tree: Tree, found: Declarations, keys: Keys, role: Role = "requires") -> list[Line]:
    lines = []
    for place, text in enumerate(tree.get(list, *keys)):
        if isinstance(text, str):
            if keys[0] == "project" and parse_requirement(text) is None:  # PDM puts `-e PATH` in groups
                tree.fail(keys, f"has {printable(text)!r}, which is not a valid requirement")
            lines += found.parse(text, tree.file, (*keys, place), role=role)
    return lines


def _dynamic(tree: Tree, found: Declarations, *keys: str) -> list[Line]:
    names = [tree.get(str, *each) for each in tree.each(*_DYNAMIC, *keys, "file")]
    return [line for name in names for line in pip.read(tree.file.parent / name, found, name).lines]


def _uv_sources(tree: Tree, found: Declarations) -> dict[str, str]:
    """Heed the indexes. The result has the URL of each package that comes from none."""
    folder, urls, pinned = tree.file.parent, {}, []
    settings = from_uv(tree.get(dict, *_UV), tree.file)
    named = {entry.get("name"): entry for entry in tree.get(list, *_UV, "index") if "url" in entry}
    for name, keys in _sources(tree):
        source = tree.get(dict, *keys)
        if index := tree.get(str, *keys, "index"):
            if index in named:
                pinned.append((name, uv_index(named[index], folder)))
            else:  # a workspace's root may define it
                problem = f"{tree.file} takes {name} from the index {index!r}, which it does not define"
                found.caveats[name].append(f"{problem}; the other indexes are asked")
        elif "git" in source:
            ref = "".join(f"@{source[key]}" for key in ("rev", "tag", "branch") if key in source)
            inside = f"#subdirectory={source['subdirectory']}" if "subdirectory" in source else ""
            urls[name] = f"git+{str(source['git']).removeprefix('git+')}{ref}{inside}"
        elif "url" in source or "path" in source:
            urls[name] = str(source.get("url") or (folder / str(source["path"])).resolve().as_uri())
    for name, url in urls.items():
        found.note_url(name, url, tree.file)
    found.indexes = found.indexes.over(Settings(pinned=tuple(pinned))).over(settings)
    return urls


def _sources(tree: Tree) -> Iterator[tuple[str, Keys]]:
    for name in tree.get(dict, *_UV, "sources"):
        yield from ((canonicalize_name(name), keys) for keys in tree.each(*_UV, "sources", name))
