"""Apply rules to a function's text and verify the result, without running any of it."""

import ast
import builtins
import dataclasses
import symtable
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache

from regraft.rewriting.declarations import ENTRY, HOOKS, Rule
from regraft.rewriting.matching import WILDCARD, Match, find, nearest
from regraft.rewriting.source import FunctionSource
from regraft.rewriting.splicing import Splicer

_EXCERPT_LINES = 8


class RuleMiss(Exception):
    """A rule does not fit its target."""

    def __init__(self, rule: Rule, release: str, problem: str) -> None:
        super().__init__(f"rule {rule.name} does not fit {rule.target} in {release}: {problem}")
        self.rule, self.release, self.problem = rule, release, problem

    def __reduce__(self) -> tuple[object, ...]:
        return RuleMiss, (self.rule, self.release, self.problem)


def rewrite(source: FunctionSource, rules: Iterable[Rule], release: str) -> FunctionSource:
    """Apply the rules in order. `release`, such as "trl 1.0.0", is for the message of a RuleMiss."""
    known = _global_reads(source) | set(vars(builtins)) | {HOOKS}
    stock, rules = source, list(rules)
    for rule in rules:
        try:
            source = _apply(source, rule, release)
            source.compile(source.path)
        except SyntaxError as error:
            raise RuleMiss(rule, release, f"the result does not compile: {error.msg}") from error
        if undefined := _global_reads(source) - known:
            raise RuleMiss(rule, release, f"the result leaves {', '.join(sorted(undefined))} undefined")
    for name in sorted(_early_reads(source) - _early_reads(stock)):
        rule = next((rule for rule in rules if name in rule.replacement), rules[-1])
        raise RuleMiss(rule, release, f"the result reads {name} before it is set")
    return source


def _apply(source: FunctionSource, rule: Rule, release: str) -> FunctionSource:
    named = _wildcards(rule.anchor) | _wildcards(rule.after or "")
    captured = set() if rule.anchor == ENTRY else {*named, "$MATCH"} - {"$_", "$*_"}
    if unbound := _wildcards(rule.replacement) - captured:
        names = ", ".join(sorted(unbound))
        raise RuleMiss(rule, release, f"the replacement uses {names}, which the anchor does not capture")
    if rule.anchor == ENTRY:
        return dataclasses.replace(source, text=Splicer(source).prepend(rule.replacement))
    matches = find(rule.anchor, source.tree)
    if not (matches if rule.hits is None else len(matches) == rule.hits):
        raise RuleMiss(rule, release, _explain_count(source, rule, matches))
    if rule.after:
        if not _stand_above(above := find(rule.after, source.tree), matches):
            raise RuleMiss(rule, release, f"`{rule.anchor}` no longer comes after `{rule.after}`")
        matches = [Match(match.nodes, above[-1].captures | match.captures) for match in matches]
    if rule.offers is not None and (unmet := _attributes_read(source.tree, matches) - set(rule.offers)):
        names = ", ".join(f".{name}" for name in sorted(unmet))
        raise RuleMiss(rule, release, f"the method reads {names}, which the replacement does not have")
    return dataclasses.replace(source, text=Splicer(source).replace(matches, rule.replacement))


def _stand_above(earlier: list[Match], later: list[Match]) -> bool:
    return bool(earlier) and all(a.nodes[0].lineno < b.nodes[0].lineno for a in earlier for b in later)


def _wildcards(text: str) -> set[str]:
    return {wildcard[0] for wildcard in WILDCARD.finditer(text)}


def _explain_count(source: FunctionSource, rule: Rule, matches: list[Match]) -> str:
    wanted = "a match" if rule.hits is None else f"{rule.hits} match{'' if rule.hits == 1 else 'es'}"
    lines = [f"expected {wanted}, found {len(matches)}", "  anchor:", textwrap.indent(rule.anchor, "    ")]
    places = [match.nodes for match in matches] or [nearest(rule.anchor, source.tree) or ()]
    for nodes in filter(None, places):
        label = "found" if matches else "nearest source"
        lines += [f"  {label}, {source.path}:{source.line + nodes[0].lineno - 2}:", _excerpt(source, nodes)]
    return "\n".join(lines)


def _excerpt(source: FunctionSource, nodes: Sequence[ast.stmt | ast.expr]) -> str:
    lines = source.standalone.split("\n")[nodes[0].lineno - 1 : nodes[-1].end_lineno]
    return textwrap.indent(textwrap.dedent("\n".join(lines[:_EXCERPT_LINES])), "    ")


def _attributes_read(function: ast.AST, matches: list[Match]) -> set[str]:
    """Attributes read from the matched expressions, directly or through a variable."""
    values = {match.nodes[0] for match in matches}
    variables = {
        target.id
        for node in ast.walk(function)
        if isinstance(node, ast.Assign) and node.value in values
        for target in node.targets
        if isinstance(target, ast.Name)
    }
    return {
        node.attr
        for node in ast.walk(function)
        if isinstance(node, ast.Attribute)
        and (node.value in values or (isinstance(node.value, ast.Name) and node.value.id in variables))
    }


def _early_reads(source: FunctionSource) -> set[str]:
    """Variables that are read above the first line that sets them."""
    lines: dict[tuple[str, bool], list[int]] = defaultdict(list)
    for node in ast.walk(source.tree):
        if isinstance(node, ast.Name):
            lines[node.id, isinstance(node.ctx, ast.Load)].append(node.lineno)
        elif isinstance(node, ast.arg):
            lines[node.arg, False].append(node.lineno)
    first = {key: min(numbers) for key, numbers in lines.items()}
    return {name for (name, read), line in first.items() if read and line < first.get((name, False), 0)}


@lru_cache(maxsize=8)  # one rule's result is the next one's source
def _global_reads(source: FunctionSource) -> frozenset[str]:
    names: set[str] = set()
    tables = [symtable.symtable(source.standalone, source.path, "exec")]
    while tables:
        table = tables.pop()
        names |= {s.get_name() for s in table.get_symbols() if s.is_global() and s.is_referenced()}
        tables += table.get_children()
    return frozenset(names)
