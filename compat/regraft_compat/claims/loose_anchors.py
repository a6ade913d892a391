"""An anchor whose source is known only by the names that a project files its edit under."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from regraft_compat.claims.evaluation import HOLDS, Claim, Context, Verdict
from regraft_compat.claims.names import source_of
from regraft_compat.kinds import Kind
from regraft_compat.symbols.answers import Found
from regraft_compat.symbols.resolver import Resolver


@dataclass(frozen=True, kw_only=True)
class LooseAnchor(Claim):
    """The symbol is a package. One of the functions, in a module or class called `place`, has a match."""

    place: str
    functions: tuple[str, ...] = ()  # none for the whole of the place
    text: str = ""
    regex: str = ""

    def evaluate(self, context: Context) -> Verdict:
        resolver = context.own_resolver
        places = [*places_named(context, self.symbol, self.place)]
        targets = [f for place in places for f in _functions(resolver, place, self.functions)]
        for source in filter(None, (source_of(resolver, target) for target in targets)):
            if re.search(self.regex, source) if self.regex else self.text in source:
                return HOLDS
        subject = f"{self.symbol}.{self.place}" + "".join(f".{name}" for name in self.functions[:1])
        where = f"{' or '.join(self.functions)} in {self.place}" if self.functions else self.place
        problem = f"{where} has no match for" if targets else f"there is no {where} to search for"
        return Verdict(False, f"{problem} {self.regex or self.text!r}", Kind.ANCHOR, subject)


@dataclass(frozen=True, kw_only=True)
class HasPlace(Claim):
    """Not a pin: the package has a module or a class of this name."""

    place: str

    def evaluate(self, context: Context) -> Verdict:
        return Verdict(any(places_named(context, self.symbol, self.place)))


def places_named(context: Context, package: str, name: str) -> Iterator[Found]:
    ending = f"/{name}.py"
    paths = (path for path in context.release.open().paths if path.endswith(ending))
    answers = [context.own_resolver.import_module(path[:-3].replace("/", ".")) for path in paths]
    if name[:1].isupper() or "." in name:
        answers.append(context.own_resolver.resolve(f"{package}.{name.removeprefix(f'{package}.')}"))
    return (answer for answer in answers if isinstance(answer, Found) and answer.module)


def _functions(resolver: Resolver, place: Found, names: tuple[str, ...]) -> Iterator[Found]:
    if not names or place.module is None or place.kind == "def":
        yield place
        return
    owners = [place]
    if place.kind == "module":
        defined = resolver.facts(place.module).get("names", {})
        classes = (name for name, binding in defined.items() if binding["kind"] == "class")
        owners += [cls for name in classes if isinstance(cls := resolver.attribute(place, name), Found)]
    for answer in (resolver.attribute(owner, name) for owner in owners for name in names):
        if isinstance(answer, Found) and answer.kind == "def":
            yield answer
