"""Whether one of regraft's patches fits a release, by the same rules and engine as at run time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from regraft.rewriting import FunctionSource, Patch, Rule, RuleMiss, rewrite
from regraft_compat.claims.evaluation import Claim, Context, Verdict
from regraft_compat.claims.names import not_found
from regraft_compat.kinds import Kind
from regraft_compat.sources.files import Files
from regraft_compat.symbols import syntax
from regraft_compat.symbols.answers import Found
from regraft_compat.symbols.fact_store import FactStore

Sources = dict[str, FunctionSource]  # by the dotted name of the definition
_rewritten: dict[tuple[str, str | None, Rule], str] = {}  # most methods are the same in several releases


class _Refusal(Exception):
    def __init__(self, verdict: Verdict) -> None:
        self.verdict = verdict


@dataclass(frozen=True, kw_only=True)
class Fits(Claim):
    """The patch applies alone, as when the others are disabled, and after those that come before it."""

    patch: Patch
    earlier: tuple[Patch, ...]
    required: bool  # a release for which it has no rule is a break

    def evaluate(self, context: Context) -> Verdict:
        versions = {self.module: context.release.version}
        rules = self.patch.rules_for(versions)
        if not rules:
            if self.required:
                return Verdict(False, f"patch {self.patch.name} has no rule for {context.release}", Kind.RULE)
            return Verdict(True, kind=Kind.NOT_NEEDED)
        try:
            touched = _apply(context, rules, {})
        except _Refusal as refusal:
            return refusal.verdict
        sources: Sources = {}
        for patch in self.earlier:
            try:
                sources = _apply(context, patch.rules_for(versions), sources)
            except _Refusal:
                continue  # it is refused whole at run time too, and has its own pin
        try:
            if touched.keys() & sources.keys():
                _apply(context, rules, sources)
        except _Refusal as refusal:
            return refusal.verdict._replace(message=f"after the earlier patches, {refusal.verdict.message}")
        return Verdict(True, ", ".join(rule.name for rule in rules))


def _apply(context: Context, rules: Sequence[Rule], sources: Sources) -> Sources:
    sources = dict(sources)
    for rule in rules:
        found = _target(context, rule)
        source = sources.get(found.name) or _read(context, found)
        key = (source.text, source.owner, rule)
        try:
            with syntax.PARSER:
                if key not in _rewritten:
                    _rewritten[key] = rewrite(source, [rule], str(context.release)).text
        except RuleMiss as miss:
            raise _Refusal(Verdict(False, str(miss), Kind.ANCHOR, rule.target)) from None
        sources[found.name] = replace(source, text=_rewritten[key])
    return sources


def _target(context: Context, rule: Rule) -> Found:
    answer = context.resolver.resolve(rule.target)
    if not isinstance(answer, Found) or answer.condition:
        verdict = not_found(rule.target, answer)
    elif answer.others or answer.module is None:
        verdict = Verdict(None, "which definition applies is decided at run time")
    elif answer.kind != "def" or answer.module.compiled:
        verdict = Verdict(False, "it is not a Python function", Kind.ANCHOR, rule.target)
    else:
        return answer
    message = f"rule {rule.name} does not fit {rule.target} in {context.release}: {verdict.message}"
    raise _Refusal(verdict._replace(message=message))


@lru_cache(16)
def _lines(store: FactStore, files: Files, path: str) -> list[str]:
    return store.text(files, path).split("\n")


def _read(context: Context, found: Found) -> FunctionSource:
    assert found.module and found.module.path
    lines = _lines(context.resolver.store, found.module.files, found.module.path)
    first, last = found.facts["line"], found.facts["end"]
    owner = found.owner.name.rpartition(".")[2] if found.owner else None
    return FunctionSource("\n".join(lines[first - 1 : last]) + "\n", found.module.path, first, owner)
