"""Swap rewritten code into live functions.

Only `__code__` changes, so decorators, subclasses and references taken earlier all keep working.
"""

import __future__

import inspect
import linecache
import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from types import CodeType, FunctionType

from regraft.core import changes
from regraft.rewriting.declarations import HOOKS, Rule
from regraft.rewriting.rewrite import RuleMiss, rewrite
from regraft.rewriting.source import FunctionSource


@dataclass
class Site:
    """A function as it was found, and the rules now in force on it."""

    function: FunctionType
    stock_code: CodeType
    stock: FunctionSource
    current: FunctionSource
    rules: list[Rule] = field(default_factory=list)


_Staged = dict[FunctionType, tuple[Site, FunctionSource, CodeType, list[Rule]]]


class Installer:
    def __init__(self, hooks: object) -> None:
        self._hooks = hooks
        self.sites: dict[FunctionType, Site] = {}

    def install(self, rules: Sequence[Rule], versions: Mapping[str, str]) -> None:
        """Apply every rule, or raise RuleMiss and change nothing."""
        for function, (site, source, code, applied) in self.stage(rules, versions).items():
            text = source.standalone
            linecache.cache[code.co_filename] = (len(text), None, text.splitlines(True), code.co_filename)
            function.__globals__[HOOKS] = self._hooks
            function.__code__, site.current, site.rules = code, source, applied
            self.sites[function] = site
            changes.record(function, "", partial(self._restore, function))

    def stage(self, rules: Sequence[Rule], versions: Mapping[str, str]) -> _Staged:
        """What the rules would make of each function. Raises RuleMiss."""
        staged: _Staged = {}
        releases = [f"{rule.package} {versions[rule.package]}" for rule in rules]
        functions = list(map(_resolve, rules, releases))  # all first: an import may install other rules
        for rule, release, function in zip(rules, releases, functions, strict=True):
            if function in staged:
                site, source, _, applied = staged[function]
            else:
                site = self.sites.get(function) or _read(function, rule, release)
                source, applied = site.current, site.rules
            source, code = _rewritten(site.stock_code, source, rule, release)
            staged[function] = site, source, code, [*applied, rule]
        return staged

    def _restore(self, function: FunctionType) -> None:
        # The hooks stay in the module's globals: a rewritten call may still be running.
        function.__code__ = self.sites.pop(function).stock_code


def _resolve(rule: Rule, release: str) -> FunctionType:
    try:
        function = inspect.unwrap(pkgutil.resolve_name(rule.target))
    except Exception as error:  # importing upstream code can raise anything
        raise RuleMiss(rule, release, f"it cannot be loaded: {type(error).__name__}: {error}") from error
    function = getattr(function, "fget", getattr(function, "__func__", function))
    if not isinstance(function, FunctionType):
        raise RuleMiss(rule, release, f"it is a {type(function).__name__}, not a Python function")
    return function


def _read(function: FunctionType, rule: Rule, release: str) -> Site:
    code = function.__code__
    text = "".join(linecache.getlines(code.co_filename, function.__globals__))
    if (source := _source_of(code, code.co_filename, text)) is None:
        problem = f"it is now {code.co_qualname} from {code.co_filename}, whose source cannot be read"
        raise RuleMiss(rule, release, f"{problem} or is not what was imported")
    return Site(function, code, source, source)


@cache
def _source_of(code: CodeType, path: str, module_text: str) -> FunctionSource | None:
    try:
        source = FunctionSource.from_module(module_text, path, code.co_qualname, code.co_firstlineno)
        again = source.compile(path, _future_flags(code))
    except (LookupError, SyntaxError):
        return None
    # Not the bytecode, which depends on the rest of the module.
    return source if (again.co_names, again.co_varnames) == (code.co_names, code.co_varnames) else None


@cache  # patching again after an undo is then nearly free
def _rewritten(
    stock: CodeType, source: FunctionSource, rule: Rule, release: str
) -> tuple[FunctionSource, CodeType]:
    source = rewrite(source, [rule], release)
    code = source.compile(f"{source.path}, {stock.co_qualname} as rewritten by regraft", _future_flags(stock))
    if code.co_freevars != stock.co_freevars:
        raise RuleMiss(rule, release, "the result would need another closure")
    return source, code


def _future_flags(code: CodeType) -> int:
    return code.co_flags & __future__.annotations.compiler_flag
