"""What a use of one package needs from the releases of another."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache

from regraft.core.caps import within
from regraft_compat.claims.dependencies import DependencyImports, ImportedBy
from regraft_compat.claims.evaluation import Claim, Evaluator, Verdicts
from regraft_compat.claims.inheritance import ForeignBase, Heritage
from regraft_compat.claims.names import Call, Exists, Keyword
from regraft_compat.claims.options import Option
from regraft_compat.claims.overrides import Override
from regraft_compat.claims.strings import Accepts
from regraft_compat.errors import Unavailable
from regraft_compat.scanning.guards import (
    Atom,
    Guard,
    Required,
    VersionTest,
    atoms,
    both,
    either,
    negate,
    substitute,
)
from regraft_compat.scanning.values import Use
from regraft_compat.sources.catalog import Catalog
from regraft_compat.sources.files import Release
from regraft_compat.versions import ceiling

# Following every import of a large package would mean reading most of it, in each release.
DEPENDENCIES = {"trl": ("transformers", "peft", "accelerate"), "peft": ("transformers", "accelerate")}


def with_dependencies(
    evaluator: Evaluator, uses: Sequence[Use], declared: Collection[str], chosen: Collection[str] = ()
) -> list[Use]:
    """`chosen` are the packages under check, if not all that the project uses or declares."""
    uses = _with_checks_lifted(evaluator.catalog, uses)
    used = {evaluator.package_of(use.claim) for use in uses}
    involved = used.union(declared, chosen).intersection(evaluator.catalog.packages)
    checked = set(chosen) or involved
    unchecked = involved - (used & checked)
    return [*uses, *_inherited(evaluator, uses, checked), *_imported(uses, unchecked, checked)]


def _with_checks_lifted(catalog: Catalog, uses: Sequence[Use]) -> list[Use]:
    """A check that passes at the cap would rise with it, so it hides nothing above the cap."""

    @cache
    def plain(atom: Atom) -> Guard:
        if not isinstance(atom, Required):
            return atom
        package = catalog.packages[catalog.by_module[atom.module].name]
        with suppress(Unavailable):
            cap = ceiling(package.supported)
            if cap and not atom.is_declared and atom.holds(catalog.supported(package.name)[-1].version):
                return either(atom.test, negate(VersionTest(atom.module, "", cap)))
        return atom.test

    checked = {
        guard for guard in {use.guard for use in uses} if any(isinstance(a, Required) for a in atoms(guard))
    }
    return [replace(use, guard=substitute(use.guard, plain)) if use.guard in checked else use for use in uses]


def _inherited(evaluator: Evaluator, uses: Sequence[Use], dependencies: Collection[str]) -> list[Use]:
    """A field or a method that a class has from a dependency is a use of each allowed release of that."""
    heirs: dict[str, list[tuple[Use, Heritage]]] = {}
    for use in _by_class(uses):
        package = evaluator.package_of(use.claim)
        if not set(DEPENDENCIES.get(package, ())).isdisjoint(dependencies) and (cls := _class_of(use)):
            heirs.setdefault(package, []).append((use, Heritage(cls)))
    found: list[Use] = []
    for package, own in heirs.items():
        tests = {atom for use, _ in own for atom in atoms(use.guard) if isinstance(atom, Claim)}
        questions = {
            *(heritage for _, heritage in own),
            *(t for t in tests if evaluator.package_of(t) == package),
        }
        for release, verdicts in evaluator.ask_all(
            dict.fromkeys(_ends(evaluator, package), questions)
        ).items():
            for use, heritage in own:
                if value := verdicts[heritage].value:
                    found += _moved_to(ForeignBase(*value), use, release, verdicts)
    return [use for use in dict.fromkeys(found) if evaluator.package_of(use.claim) in dependencies]


def _by_class(uses: Sequence[Use]) -> Iterator[Use]:
    """A recipe's key may be a field of any of several classes."""
    for use in uses:
        if isinstance(option := use.claim, Option):
            classes = (
                name for name in (option.symbol, *option.others) if name.startswith(f"{option.module}.")
            )
            yield from (replace(use, claim=Keyword(name, keyword=option.keyword)) for name in classes)
        else:
            yield use


def _class_of(use: Use) -> str | None:
    if isinstance(use.claim, Keyword | Accepts):
        cls = use.claim.symbol
    elif use.role in ("member", "override") and isinstance(use.claim, Exists | Override):
        cls = use.claim.symbol.rpartition(".")[0]
    else:
        return None
    return cls if cls.rpartition(".")[2][:1].isupper() else None


def _ends(evaluator: Evaluator, name: str) -> list[Release]:
    """The oldest and the newest release that the project allows."""
    package = evaluator.catalog.packages[name]
    try:
        releases = evaluator.catalog.supported(name)
    except Unavailable as error:
        evaluator.catalog.warn(f"{error}; what {name} inherits from other packages is not checked")
        return []
    tracked = [release for release in releases if within(release.version, f">={package.since}")] or releases
    return tracked[:1] + tracked[-1:]


def _moved_to(base: ForeignBase, use: Use, release: Release, verdicts: Verdicts) -> Iterator[Use]:
    def moved(claim: Atom) -> Claim | None:
        if isinstance(claim, Keyword | Accepts) and claim.symbol == _class_of(use):
            is_inherited = base.own_fields is not None and claim.keyword not in ("", *base.own_fields)
            return replace(claim, symbol=base.symbol) if is_inherited else None
        if not isinstance(claim, Exists | Override):
            return None
        owner, _, name = claim.symbol.rpartition(".")
        is_inherited = owner == _class_of(use) and name not in base.own_names
        return replace(claim, symbol=f"{base.symbol}.{name}") if is_inherited else None

    def in_this_release(atom: Atom) -> Guard:
        if atom.module != use.claim.module:
            return atom
        if isinstance(atom, VersionTest):
            return atom.holds(release.version)
        return moved(atom) or (isinstance(atom, Claim) and bool(verdicts[atom].holds))

    if claim := moved(use.claim):
        guard = both(substitute(use.guard, in_this_release), VersionTest(claim.module, "", base.specifier))
        if guard is not False:
            # The name may be one that the class itself has dropped, and that its base never had.
            yield replace(
                use, claim=claim, guard=guard, role="override" if use.role == "override" else "member"
            )


def _importers(uses: Sequence[Use], with_peft: bool) -> Iterator[tuple[str, Use, tuple[str, ...]]]:
    """Each name whose loading or calling imports from other packages, with a use of it and those packages."""
    first: dict[str, Use] = {}
    for use in uses:
        if use.role == "import" and use.guard is True and use.claim.module in DEPENDENCIES:
            # All of peft loads with any of it. TRL loads what a name needs, and peft if it is installed.
            first.setdefault("peft" if with_peft else "", use)
            first.setdefault("peft" if use.claim.module == "peft" else use.claim.symbol, use)
        elif isinstance(use.claim, Call) and use.claim.module == "transformers":
            yield use.claim.symbol, use, ("peft",)
    yield from (
        (symbol, use, DEPENDENCIES[symbol.partition(".")[0]]) for symbol, use in first.items() if symbol
    )


def imports_of(uses: Sequence[Use], involved: Collection[str]) -> Iterator[Use]:
    """What each release of a package imports from the others that the project uses or declares."""
    for symbol, use, sources in _importers(uses, with_peft=False):
        yield from (
            replace(use, claim=DependencyImports(symbol, companion=name))
            for name in sources
            if name in involved
        )


def _imported(
    uses: Sequence[Use], importers: Collection[str], dependencies: Collection[str]
) -> Iterator[Use]:
    """The same from the other side, where the importers are not under check themselves."""
    for symbol, use, sources in _importers(uses, with_peft=True):
        if symbol.partition(".")[0] in importers:
            claims = (ImportedBy(name, importer=symbol) for name in sources if name in dependencies)
            yield from (replace(use, claim=claim) for claim in claims)
