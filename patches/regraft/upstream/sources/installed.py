"""The installed release, as its files are. Its version number is not asked."""

import importlib.util
import inspect
import os
import pkgutil
from functools import cache
from pathlib import Path

from regraft.upstream.sources import validated
from regraft.upstream.sources.closure import Class, Package

TRUST = "REGRAFT_TRUST_UNTRAINED"  # how a release gets validated in the first place
UNREADABLE = (OSError, SyntaxError, ValueError, ImportError, RecursionError)


def unvalidated(target: str, methods: tuple[str, ...], alone: tuple[str, ...] = ()) -> tuple[str, ...]:
    """The names of the relied-on sources that differ from those of the nearest validated release."""
    return () if os.environ.get(TRUST) == "1" else _unvalidated(target, methods, alone)


@cache
def _unvalidated(target: str, methods: tuple[str, ...], alone: tuple[str, ...]) -> tuple[str, ...]:
    try:
        cls = _class(target)
        found = validated.digests(cls.closure(methods, alone))
    except UNREADABLE:
        return (target.rpartition(".")[2],)
    return (
        validated.compare(found, validated.validated_releases(target)).differing
        if cls.lineage
        else (cls.name,)
    )


@cache
def called_methods(target: str, roots: tuple[str, ...], stops: tuple[str, ...] = ()) -> frozenset[str]:
    """`roots`, and the methods and properties that they reach on `self`, inherited ones too.

    A stop is not entered, and is in the result only if it is a root. Imports the class.
    """
    try:
        cls = _class(target)
        sources = cls.closure(roots, stops)
    except UNREADABLE:
        return frozenset(roots)  # `unvalidated` then puts all in doubt
    reached = {source.name.removeprefix(f"{cls.name}.") for source in sources if "." in source.name}
    live = pkgutil.resolve_name(target)
    methods = {name for name in reached - set(stops) if _is_method(inspect.getattr_static(live, name, None))}
    return frozenset(roots) | {name for name in methods if not name.startswith("__")}


def assigned(target: str) -> frozenset[str]:
    """The attributes that the class sets on `self`."""
    try:
        return frozenset(_class(target).assignments)
    except UNREADABLE:
        return frozenset()


def _is_method(member: object) -> bool:
    return hasattr(member, "__get__")


@cache
def _class(target: str) -> Class:
    return Class(_package(target.partition(".")[0]), target)


@cache
def _package(name: str) -> Package:
    spec = importlib.util.find_spec(name)
    folders = [Path(folder) for folder in (spec and spec.submodule_search_locations) or ()]

    def read(path: str) -> str | None:
        root, _, rest = path.partition("/")
        files = (folder / rest for folder in folders if root == name)
        return next((importlib.util.decode_source(f.read_bytes()) for f in files if f.is_file()), None)

    return Package(read)
