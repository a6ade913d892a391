"""Whether a release imports what a dependency that it allows does not have."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

from packaging.version import Version

from regraft.core.caps import within
from regraft_compat.claims.evaluation import Claim, Context, Verdict
from regraft_compat.claims.names import Exists, Importable, not_found
from regraft_compat.errors import Unavailable
from regraft_compat.kinds import Kind
from regraft_compat.sources.catalog import requirement_on
from regraft_compat.sources.files import Release
from regraft_compat.symbols.answers import Found, Module
from regraft_compat.symbols.resolver import Resolver


@dataclass(frozen=True, kw_only=True)
class DependencyImports(Claim):
    """Importing the symbol works with the first and the last allowed release of each major version."""

    companion: str

    def evaluate(self, context: Context) -> Verdict:
        start = context.own_resolver.resolve(self.symbol)
        if not isinstance(start, Found) or start.module is None:
            return not_found(self.symbol, start)
        package = context.catalog.packages[self.companion]
        needs = _as_claims(_imports_from(context.own_resolver, start, package.module))
        if not needs:
            return Verdict(True, f"it needs nothing from {package.name}")
        context.consult(package.name)
        allowed = context.catalog.allowed(context.release, package.name)
        allowed = [r for r in allowed if within(r.version, package.supported)]
        allowed = [r for r in allowed if within(r.version, f">={package.since}")]
        if not allowed:
            return Verdict(True, f"it needs nothing from a supported release of {package.name}")

        def lacks(release: Release) -> list[Claim]:
            verdicts = context.evaluator.ask(release, needs)
            for verdict in verdicts.values():
                if verdict.kind == Kind.FAULT:
                    raise Unavailable(verdict.message)
            return [claim for claim, verdict in verdicts.items() if verdict.holds is False]

        majors = [list(run) for _, run in groupby(allowed, lambda release: Version(release.version).major)]
        probes = list(dict.fromkeys(release for run in majors for release in (run[0], run[-1])))
        for earlier, probe in zip([probes[0], *probes], probes, strict=False):
            if lacks(probe):
                low, high = allowed.index(earlier), allowed.index(probe)
                first = allowed[
                    bisect_left(allowed, True, min(low + 1, high), high, key=lambda r: bool(lacks(r)))
                ]
                missing = ", ".join(f"{claim.symbol} (in {needs[claim]})" for claim in lacks(first))
                message = f"it allows {first}, which lacks what it imports: {missing}"
                return Verdict(False, message, Kind.DEPENDENCY, self.symbol)
        return Verdict(True, f"checked with {package.name} " + ", ".join(probe.version for probe in probes))


@dataclass(frozen=True, kw_only=True)
class Imports(Claim):
    """Not a pin: its value maps what loading the symbol imports from a package to the module that does."""

    source: str

    def evaluate(self, context: Context) -> Verdict:
        start = context.own_resolver.resolve(self.symbol)
        if not isinstance(start, Found) or start.module is None:
            return not_found(self.symbol, start)
        return Verdict(True, value=_imports_from(context.own_resolver, start, self.source))


@dataclass(frozen=True, kw_only=True)
class ImportedBy(Claim):
    """From the other side: the symbol is a package, and has what loading `importer` needs.

    That is the importer's newest release that the project allows and that allows this release.
    """

    importer: str

    def evaluate(self, context: Context) -> Verdict:
        catalog, release = context.catalog, context.release
        package = catalog.by_module.get(self.importer.partition(".")[0])
        if package is None:
            return Verdict(None, f"{self.importer} is not in a tracked package")
        context.consult(package.name)
        specifier = catalog.packages[package.name].supported
        supported = [r for r in catalog.stable(package.name) if within(r.version, specifier)]
        specifiers = ((r, requirement_on(r.open().requires, release.package, True)) for r in supported[::-1])
        importer = next((r for r, specifier in specifiers if within(release.version, specifier or "")), None)
        if importer is None:
            return Verdict(True, f"no supported release of {package.name} allows it")
        question = Imports(self.importer, source=self.symbol)
        imports = context.evaluator.ask(importer, [question])[question]
        if imports.kind == Kind.FAULT:
            raise Unavailable(imports.message)
        needs = _as_claims(imports.value or {})
        verdicts = {claim: claim.evaluate(context) for claim in needs}
        if fault := next((verdict for verdict in verdicts.values() if verdict.kind == Kind.FAULT), None):
            return fault
        missing = [f"{c.symbol} (in {needs[c]})" for c, verdict in verdicts.items() if verdict.holds is False]
        if not missing:
            return Verdict(True, f"checked with {importer}")
        message = f"{importer} allows it, but imports what it lacks: {', '.join(missing)}"
        return Verdict(False, message, Kind.DEPENDENCY, self.importer)


def _imports_from(resolver: Resolver, start: Found, package: str) -> dict[str, str]:
    assert start.module
    if start.name.startswith("transformers."):  # following its imports would mean reading most of it
        facts = resolver.facts(start.module)
        own = (*facts.get("imports", ()), *facts.get("imports_with", {}).get(package, ()))
        imports = [(start.module.name, name) for name in own]
        imports += [(start.name, name) for name in start.facts.get("imports", ())]
    else:
        imports = [*_eager_imports(resolver, start.module, package)]
    return {name: module for module, name in imports if name.partition(":")[0].partition(".")[0] == package}


def _as_claims(imports: dict[str, str]) -> dict[Claim, str]:
    return {
        Importable(name[:-1]) if name.endswith(":") else Exists(name.replace(":", ".")): module
        for name, module in imports.items()
    }


def _eager_imports(resolver: Resolver, start: Module, installed: str) -> Iterator[tuple[str, str]]:
    """Every import that loading a module is sure to lead to within its package, with its importer."""
    pending, seen = [start.name], set()
    while pending:
        name = pending.pop()
        found = resolver.import_module(name) if name not in seen else None
        seen.add(name)
        if not isinstance(found, Found) or found.module is None:
            continue
        pending += filter(None, [name.rpartition(".")[0]])
        facts = resolver.facts(found.module)
        for reference in (*facts.get("imports", ()), *facts.get("imports_with", {}).get(installed, ())):
            source, _, attribute = reference.partition(":")
            source = found.module.absolute(source)
            yield name, f"{source}:{attribute}"
            if source.partition(".")[0] == name.partition(".")[0]:
                target = resolver.follow(reference, found.module)  # a lazy module loads where the name lives
                pending += [
                    source,
                    *([target.module.name] if isinstance(target, Found) and target.module else []),
                ]
