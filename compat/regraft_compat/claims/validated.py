"""Whether a validated release had the source that a trainer's optimizations rely on."""

import ast
import difflib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from regraft.trainers import TRAINERS
from regraft.trainers.spec import Optimization, TrainerSpec
from regraft.upstream import sources
from regraft.upstream.sources import validated
from regraft.upstream.sources.closure import Class, Package
from regraft.upstream.sources.outlines import Statement
from regraft_compat.claims.evaluation import Claim, Context, Verdict
from regraft_compat.errors import BadUsage, Unavailable
from regraft_compat.kinds import Kind
from regraft_compat.sources.cache import Cache, code_digest, digest
from regraft_compat.sources.files import Release
from regraft_compat.symbols import syntax


@dataclass(frozen=True, kw_only=True)
class Validated(Claim):
    trainer: str
    knowledge: str  # `knowledge()`, so that no verdict outlives it

    def evaluate(self, context: Context) -> Verdict:
        spec, release = TRAINERS[self.trainer], context.release
        if not optimizations_in(spec, release):
            return Verdict(True, kind=Kind.NOT_NEEDED)
        releases = validated.validated_releases(spec.target)
        if not releases:
            return Verdict(None, f"{spec.title} has no validated release", Kind.UNVALIDATED, spec.target)
        found = digests_by_optimization(spec, release, context.catalog.cache)
        doubted = [
            optimization
            for optimization in found
            if validated.compare(found[optimization], releases).differing
        ]
        if not doubted:
            return Verdict(True)
        comparison = validated.compare(
            frozenset().union(*(found[optimization] for optimization in doubted)), releases
        )
        message = (
            f"no validated release has this code; the nearest, {release.package} {comparison.nearest}, "
            f"differs in {', '.join(comparison.differing)}\n"
            f"in doubt, and off at run time: {'; '.join(optimization.name for optimization in doubted)}"
        )
        try:
            nearest = published(context, str(comparison.nearest))
            diff = _diff(spec.target, doubted, comparison.differing, nearest, release)
        except Unavailable as error:
            raise Unavailable(f"{message}\nthe diff cannot be shown: {error}") from None
        return Verdict(None, f"{message}\n{diff}", Kind.UNVALIDATED, spec.target)


@cache
def knowledge() -> str:
    """A digest of the declarations, of the validated releases' source and of the code that reads it."""
    return digest(_reader(), validated.FILE.read_bytes(), repr(TRAINERS))


def published(context: Context, version: str) -> Release:
    context.consult(context.release.package)
    try:
        return context.catalog.find(context.release.package, version)
    except BadUsage as error:  # a mirror need not have every release
        raise Unavailable(str(error)) from None


def optimizations_in(spec: TrainerSpec, release: Release) -> list[Optimization]:
    """An optimization applies where its patch has rules."""
    patches = {patch.name for patch in spec.patches if patch.rules_for({release.package: release.version})}
    return [optimization for optimization in spec.optimizations if optimization.patch in patches]


@contextmanager
def reading(release: Release, target: str) -> Iterator[Class]:
    files = release.open()
    package = Package(lambda path: syntax.decode(files.read(path)) if path in files.paths else None)
    try:
        with syntax.PARSER:
            yield Class(package, target)
    except (*syntax.UNPARSABLE, ImportError) as error:
        file = getattr(error, "filename", None) or "a file"
        raise Unavailable(f"{file} of {release} cannot be parsed: {syntax.why_unparsable(error)}") from None


def digests_by_optimization(
    spec: TrainerSpec, release: Release, kept: Cache
) -> dict[Optimization, validated.Digests]:
    optimizations = optimizations_in(spec, release)
    declared = [(optimization.methods, optimization.alone) for optimization in optimizations]

    def compute() -> list[list[tuple[str, str]]]:
        with reading(release, spec.target) as cls:
            return [sorted(validated.digests(cls.closure(*names))) for names in declared]

    found = kept.remember("bodies", f"{_reader()} {release.id} {spec.target} {declared}", compute)
    sets = (frozenset((name, digest) for name, digest in pairs) for pairs in found)
    return dict(zip(optimizations, sets, strict=True))


@cache
def _reader() -> str:
    return code_digest(Path(sources.__file__).parent)


def _diff(
    target: str, optimizations: list[Optimization], names: Collection[str], old: Release, new: Release
) -> str:
    def side(release: Release) -> dict[str, tuple[str, list[str]]]:
        """Each name's heading and lines."""
        with reading(release, target) as cls:
            found = dict.fromkeys(body for s in optimizations for body in cls.closure(s.methods, s.alone))
        shown = {}
        for name in names:
            statements = [statement for body in found if body.name == name for statement in body.statements]
            where = "".join(f", {s.module.path}:{s.line}" for s in statements[:1])
            shown[name] = f"{name} in {release}{where}", [line for s in statements for line in _lines(s)]
        return shown

    lines: list[str] = []
    for (was_at, was), (now_at, now) in zip(side(old).values(), side(new).values(), strict=True):
        lines += difflib.unified_diff(was, now, was_at, now_at, n=2, lineterm="")
    return "\n".join(lines)


def _lines(statement: Statement) -> list[str]:
    return [*(f"if {ast.unparse(condition)}:" for condition in statement.conditions), *statement.lines]
