"""The claims about one name. Each is a kind of pin, and each has a kind of drift that breaks it."""

import re
import textwrap
from abc import abstractmethod
from dataclasses import dataclass

from regraft.rewriting.matching import find
from regraft_compat.claims.evaluation import HOLDS, Claim, Context, Verdict
from regraft_compat.claims.open_keywords import is_looked_for
from regraft_compat.errors import nearest_hint
from regraft_compat.kinds import Kind
from regraft_compat.symbols import syntax
from regraft_compat.symbols.answers import Absent, Answer, Found, Unknown, explain, presence
from regraft_compat.symbols.classes import member
from regraft_compat.symbols.defaults import same_value, value_of
from regraft_compat.symbols.resolver import Resolver
from regraft_compat.symbols.signatures import Signature, return_lengths, signature_of

UNREAD = "unread"  # the value of a verdict on a keyword that only **kwargs takes


def not_found(symbol: str, answer: Answer) -> Verdict:
    if not isinstance(answer, Absent):
        opaque = isinstance(answer, Unknown) and answer.opaque
        kind = Kind.FAULT if "cannot be parsed" in explain(answer) else Kind.OPAQUE if opaque else Kind.NONE
        return Verdict(None, f"cannot tell whether {symbol} exists: {explain(answer)}", kind)
    siblings = answer.parent.facts.get("members", {}) if answer.parent else {}
    hint = nearest_hint(answer.name.rpartition(".")[2], siblings, 0.75)
    return Verdict(False, f"{symbol} does not exist: {answer.reason}{hint}", Kind.REMOVED, symbol)


def source_of(resolver: Resolver, found: Found) -> str | None:
    """What `inspect.getsource` gives."""
    module = found.module
    if (
        module is None
        or module.path is None
        or module.compiled
        or found.kind not in ("def", "class", "module")
    ):
        return None
    text = resolver.store.text(module.files, module.path)
    if found.kind == "module":
        return text
    first = found.facts.get("first_line", found.facts["line"])
    return "\n".join(text.split("\n")[first - 1 : found.facts["end"]]) + "\n"


@dataclass(frozen=True)
class AboutName(Claim):
    """A claim that is broken if the name itself is missing."""

    own: bool = False  # what the class inherits from other packages does not count

    def evaluate(self, context: Context) -> Verdict:
        resolver = context.own_resolver if self.own else context.resolver
        answer = self._resolve(resolver)
        if isinstance(answer, Found) and presence(answer, optional_counts=True):
            return self._judge(resolver, answer)
        if isinstance(answer, Absent) and answer.parent and answer.parent.kind == "class":
            # As in `setattr(self, self.base_model_prefix, ...)`.
            prefix = member(resolver, answer.parent, "base_model_prefix")
            if isinstance(prefix, Found) and prefix.facts.get("default") == repr(
                answer.name.rpartition(".")[2]
            ):
                answer = Unknown("the class may set it by that name", opaque=True)
        return not_found(self.symbol, answer)

    def _resolve(self, resolver: Resolver) -> Answer:
        return resolver.resolve(self.symbol)

    @abstractmethod
    def _judge(self, resolver: Resolver, found: Found) -> Verdict: ...


@dataclass(frozen=True)
class Exists(AboutName):
    def _judge(self, resolver: Resolver, found: Found) -> Verdict:
        return Verdict(True, explain(found))


@dataclass(frozen=True)
class Importable(AboutName):
    """`import a.b` needs a module, where `from a import b` takes any attribute."""

    def _resolve(self, resolver: Resolver) -> Answer:
        return resolver.import_module(self.symbol)

    def _judge(self, resolver: Resolver, found: Found) -> Verdict:
        return HOLDS


@dataclass(frozen=True)
class NotDeprecated(AboutName):
    def _judge(self, resolver: Resolver, found: Found) -> Verdict:
        if found.deprecated:
            return Verdict(
                False, f"{self.symbol} is deprecated: {found.deprecated}", Kind.DEPRECATED, self.symbol
            )
        return HOLDS


@dataclass(frozen=True)
class AboutSignature(AboutName):
    on_instance: bool = True  # False if a method is called through its class, with `self` given

    def _judge(self, resolver: Resolver, found: Found) -> Verdict:
        signature = signature_of(resolver, found, self.on_instance)
        if isinstance(signature, Unknown):
            return Verdict(None, signature.reason, Kind.OPAQUE)
        return self._judge_signature(resolver, found, signature)

    @abstractmethod
    def _judge_signature(self, resolver: Resolver, found: Found, signature: Signature) -> Verdict: ...


@dataclass(frozen=True, kw_only=True)
class Keyword(AboutSignature):
    keyword: str
    named: bool = False  # it is not enough that **kwargs takes anything

    def _judge_signature(self, resolver: Resolver, found: Found, signature: Signature) -> Verdict:
        subject = f"{self.symbol}.{self.keyword}"
        for kind, problem in signature.mismatches(0, [self.keyword], spread=True):
            return Verdict(False, f"{self.symbol} {problem}", kind, subject)
        if warning := signature.deprecated.get(self.keyword):
            return Verdict(True, f"{subject} is deprecated: {warning}", Kind.DEPRECATED, subject)
        if signature.names(self.keyword) or is_looked_for(resolver, found, self.keyword):
            return HOLDS
        return self.unread() if self.named else Verdict(True, value=UNREAD)

    def unread(self) -> Verdict:
        message = f"{self.symbol} takes {self.keyword} only as one of its **kwargs, and nothing reads it"
        return Verdict(False, message, Kind.KEYWORD, f"{self.symbol}.{self.keyword}")


@dataclass(frozen=True, kw_only=True)
class Call(AboutSignature):
    positional: int = 0
    keywords: tuple[str, ...] = ()
    spread: bool = False  # the call passes * or ** as well

    def _judge_signature(self, resolver: Resolver, found: Found, signature: Signature) -> Verdict:
        problems = signature.mismatches(self.positional, self.keywords, self.spread)
        if not problems:
            return HOLDS
        shape = [problem for problem in problems if problem[0] != Kind.KEYWORD] or problems
        return Verdict(False, f"{self.symbol} " + " and ".join(p[1] for p in shape), shape[0][0], self.symbol)


@dataclass(frozen=True, kw_only=True)
class Default(AboutSignature):
    keyword: str
    value: str  # as Python source

    def _judge_signature(self, resolver: Resolver, found: Found, signature: Signature) -> Verdict:
        subject = f"{self.symbol}.{self.keyword}"
        for name, _, spelled in signature.parameters:
            if name == self.keyword and spelled != "...":
                home = signature.homes.get(name)
                default = spelled and value_of(resolver, spelled, home)
                if default and (
                    spelled == self.value or same_value(default, value_of(resolver, self.value, home))
                ):
                    return HOLDS
                return Verdict(
                    False,
                    f"{subject} defaults to {default or 'nothing'}, not {self.value}",
                    Kind.DEFAULT,
                    subject,
                )
        if signature.rejects_keyword(self.keyword):
            return Verdict(False, f"{self.symbol} takes no keyword {self.keyword}", Kind.KEYWORD, subject)
        return Verdict(None, f"{self.symbol} takes {self.keyword} only through **, with no visible default")


@dataclass(frozen=True)
class Defaults(AboutSignature):
    """Not a pin: its value maps each optional parameter to its position and its default."""

    def _judge_signature(self, resolver: Resolver, found: Found, signature: Signature) -> Verdict:
        own = {
            p.name: [
                place if p.kind != Kind.KEYWORD else None,
                value_of(resolver, p.default, signature.homes.get(p.name)),
            ]
            for place, p in enumerate(signature.parameters)
            if p.default is not None and p.name not in signature.inherited
        }
        return Verdict(True, value=own)


@dataclass(frozen=True, kw_only=True)
class Returns(AboutName):
    count: int

    def _judge(self, resolver: Resolver, found: Found) -> Verdict:
        lengths = return_lengths(resolver, found)
        if self.count in lengths:
            return HOLDS
        if None in lengths:
            return Verdict(
                None, f"what {self.symbol} returns is not a tuple written out in its source", Kind.OPAQUE
            )
        counts = " or ".join(sorted(map(str, lengths)))
        return Verdict(
            False, f"{self.symbol} returns {counts} values, not {self.count}", Kind.RETURNS, self.symbol
        )


@dataclass(frozen=True, kw_only=True)
class Anchor(AboutName):
    """The source holds this text, regular expression or code, which is written as a rule's anchor is."""

    text: str = ""
    regex: str = ""
    code: str = ""
    dedented: bool = False

    def _judge(self, resolver: Resolver, found: Found) -> Verdict:
        source = source_of(resolver, found)
        if source is None:
            return Verdict(None, f"{self.symbol} has no source to search", Kind.OPAQUE)
        if self.code:
            with syntax.PARSER:
                matches = bool(
                    find(self.code, syntax.parse(f"if True:\n{source}" if source[0].isspace() else source))
                )
        else:
            source = textwrap.dedent(source) if self.dedented else source
            matches = bool(re.search(self.regex, source)) if self.regex else self.text in source
        if matches:
            return HOLDS
        wanted = self.code or self.regex or self.text
        return Verdict(
            False, f"the source of {self.symbol} has no match for {wanted!r}", Kind.ANCHOR, self.symbol
        )


@dataclass(frozen=True)
class Source(AboutName):
    """Not a pin: its value is the source text."""

    def _judge(self, resolver: Resolver, found: Found) -> Verdict:
        return Verdict(True, value=source_of(resolver, found))
