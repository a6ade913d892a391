"""A pin: what must hold, in which releases, and who needs it."""

from dataclasses import dataclass, replace
from typing import Literal

from regraft.patching import PATCHES
from regraft.rewriting import Patch
from regraft.trainers import TRAINERS
from regraft.upstream import views
from regraft_compat.claims.containers import Container
from regraft_compat.claims.dependencies import DependencyImports, ImportedBy
from regraft_compat.claims.evaluation import Claim
from regraft_compat.claims.instances import Attribute
from regraft_compat.claims.logic import AllOf, AnyOf, Implies
from regraft_compat.claims.loose_anchors import LooseAnchor
from regraft_compat.claims.names import (
    Anchor,
    Call,
    Default,
    Exists,
    Importable,
    Keyword,
    NotDeprecated,
    Returns,
)
from regraft_compat.claims.options import Option, ServeFlag
from regraft_compat.claims.overrides import Override
from regraft_compat.claims.renames import NotRenamed
from regraft_compat.claims.rewrites import Fits
from regraft_compat.claims.strings import Accepts, HasKey
from regraft_compat.claims.validated import Validated, knowledge

Status = Literal["ok", "broken", "expected", "unknown"]

KINDS: dict[str, type[Claim]] = {
    "exists": Exists,
    "attribute": Attribute,
    "module": Importable,
    "not-deprecated": NotDeprecated,
    "keyword": Keyword,
    "option": Option,
    "serve-flag": ServeFlag,
    "container": Container,
    "call": Call,
    "default": Default,
    "value": Accepts,
    "key": HasKey,
    "returns": Returns,
    "override": Override,
    "anchor": Anchor,
    "loose-anchor": LooseAnchor,
    "companion": DependencyImports,
    "imported-by": ImportedBy,
}


@dataclass(frozen=True)
class Pin:
    name: str
    forms: tuple[Claim, ...]  # any one of them will do
    group: str = "pins"  # its row in the grid
    why: str = ""
    version_range: str = ""  # exactly the releases in which it holds
    only: str = ""  # the releases in which it is needed; the others are not checked


@dataclass(frozen=True)
class KnownBreak:
    pin: str
    versions: str
    reason: str


def label(claim: Claim) -> str:
    if isinstance(claim, AllOf | AnyOf):
        return f"{'all' if isinstance(claim, AllOf) else 'any'}-of:{'+'.join(map(label, claim.parts))}"
    if isinstance(claim, Implies):
        return f"if:{label(claim.condition)}:{label(claim.then)}"
    kind = next(name for name, cls in KINDS.items() if type(claim) is cls)
    if isinstance(claim, Keyword | Default | ServeFlag):
        return f"{kind}:{claim.symbol}({claim.keyword})"
    if isinstance(claim, Accepts):
        return f"{kind}:{claim.symbol}({claim.keyword or claim.position}={claim.value})"
    if isinstance(claim, Container):
        return f"{kind}:{claim.symbol}({claim.container or claim.method})"
    if isinstance(claim, HasKey):
        return f"{kind}:{claim.symbol}[{claim.entry}]"
    if isinstance(claim, LooseAnchor):
        return f"{kind}:" + ".".join([claim.symbol, claim.place, *claim.functions[:1]])
    if isinstance(claim, ImportedBy):
        return f"{kind}:{claim.importer}:{claim.symbol}"
    if isinstance(claim, Call):
        arguments = (
            ["_"] * claim.positional + [f"{name}=" for name in claim.keywords] + ["..."] * claim.spread
        )
        return f"{kind}:{claim.symbol}({', '.join(arguments)})"
    return claim.symbol if kind == "exists" else f"{kind}:{claim.symbol}"


def patch_pins() -> list[Pin]:
    """One for each of regraft's patches and each package that it rewrites, then those of its views."""
    pins = []
    for place, patch in enumerate(PATCHES):
        required = patch.name in TRAINERS
        for package in sorted({rule.package for rule in patch.rules} | ({"trl"} if required else set())):
            claim = Fits(
                package, patch=patch, earlier=PATCHES[:place], required=required and package == "trl"
            )
            only = TRAINERS[patch.name].version_range if claim.required else ""
            pins.append(Pin(f"patch:{patch.name}", (claim,), patch.name, patch.why, only=only))
    for name in sorted(set(TRAINERS) - {patch.name for patch in PATCHES}):
        absent = Patch(name=name, why="", trainers=(), rules=())
        pins.append(Pin(f"patch:{name}", (Fits("trl", patch=absent, earlier=(), required=True),), name))
    return pins + view_pins() + optimization_pins()


def optimization_pins() -> list[Pin]:
    known = knowledge()
    why = "An optimization is exact only beside validated code. `nox -s release` validates a release."
    pins = [
        Pin(f"savings:{name}", (Validated("trl", trainer=name, knowledge=known),), "savings", why)
        for name in TRAINERS
    ]
    claim = NotRenamed("trl", attributes=tuple(views.attributes()), knowledge=known)
    return [*pins, Pin("savings:attributes", (claim,), "savings", "regraft reads the old name.")]


def view_pins() -> list[Pin]:
    pins = []
    for symbol, specifier in views.attributes():
        pin = Pin(symbol, (Exists(symbol, own=True),), why="regraft reads or sets it.", only=_needed(symbol))
        # A PeftModel hands unknown names on to its base, so no release can be shown to lack one.
        is_forwarded = symbol.startswith("peft.PeftModel.")
        pins.append(replace(pin, only=specifier) if is_forwarded else replace(pin, version_range=specifier))
    return pins


def _needed(symbol: str) -> str:
    """The releases on which regraft patches the trainer that this attribute belongs to."""
    owner = symbol.split(".")[1].removesuffix("Trainer").removesuffix("Config")
    return next((spec.version_range for spec in TRAINERS.values() if spec.title == owner), "")
