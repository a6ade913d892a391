"""Which class of another package supplies a name to a class."""

from dataclasses import dataclass
from typing import NamedTuple

from regraft_compat.claims.evaluation import Claim, Context, Verdict
from regraft_compat.sources.catalog import requirement_on
from regraft_compat.symbols.answers import Found
from regraft_compat.symbols.classes import lineage


class ForeignBase(NamedTuple):
    symbol: str
    specifier: str  # the releases of its package that this release allows
    own_names: list[str]  # what the class has without that base
    own_fields: list[str] | None  # None if it writes its own constructor


@dataclass(frozen=True)
class Heritage(Claim):
    """Not a pin. Its value, if the class has a base in another tracked package, is a `ForeignBase`."""

    def evaluate(self, context: Context) -> Verdict:
        resolver = context.own_resolver
        cls = resolver.resolve(self.symbol)
        names: set[str] = set()
        fields: set[str] = set()
        constructs = False
        for base in lineage(resolver, cls) if isinstance(cls, Found) and cls.kind == "class" else ():
            if not isinstance(base, Found):
                break
            if base.module:
                members = base.facts["members"]
                # A constructor takes a field of the base even if the class assigns it again.
                fields.update(base.facts["fields"])
                names.update(base.facts["fields"], members)
                constructs |= "__init__" in members
            elif package := context.catalog.by_module.get(base.name.partition(".")[0]):
                specifier = requirement_on(context.release.open().requires, package.name, optional=True) or ""
                return Verdict(
                    True, value=[base.name, specifier, sorted(names), None if constructs else sorted(fields)]
                )
        return Verdict(True)
