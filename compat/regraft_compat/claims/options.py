"""Whether the dataclasses behind a parser take a recipe's key or a command's flag."""

import ast
from dataclasses import dataclass

from regraft_compat.claims.evaluation import HOLDS, Claim, Context, Verdict
from regraft_compat.claims.names import Keyword, not_found, source_of
from regraft_compat.errors import nearest_hint
from regraft_compat.kinds import Kind
from regraft_compat.symbols import syntax
from regraft_compat.symbols.answers import Found, Unknown
from regraft_compat.symbols.signatures import signature_of


@dataclass(frozen=True)
class Fields(Claim):
    """Not a pin: its value lists a dataclass's fields."""

    def evaluate(self, context: Context) -> Verdict:
        found = context.resolver.resolve(self.symbol)
        if not isinstance(found, Found):
            return not_found(self.symbol, found)
        signature = signature_of(context.resolver, found)
        if isinstance(signature, Unknown):
            return Verdict(None, signature.reason, Kind.OPAQUE)
        return Verdict(True, value=[parameter.name for parameter in signature.parameters])


@dataclass(frozen=True, kw_only=True)
class Option(Keyword):
    """The symbol or one of the others has this field. A script stands for the dataclasses that it parses."""

    others: tuple[str, ...] = ()
    flag: bool = False  # so it may be abbreviated, or have `no_` before it

    def evaluate(self, context: Context) -> Verdict:
        parsed = _dataclasses(context, self.symbol)
        others = [name for given in self.others for name in _dataclasses(context, given)]
        classes = list(dict.fromkeys([*parsed, *others])) if parsed else []
        failed = {}
        for name in classes:
            verdict = Keyword(name, keyword=self.keyword).evaluate(context)
            if verdict.holds or verdict.kind == Kind.FAULT:
                return verdict
            failed[name] = verdict
        # A class that has moved may be listed with both its homes. Its import reports one that is lost.
        rejecting = [name for name, verdict in failed.items() if verdict.kind == Kind.KEYWORD]
        if not classes or set(map(_last, classes)) - set(map(_last, rejecting)):
            return Verdict(None, f"the fields behind {self.symbol} cannot all be read", Kind.OPAQUE)
        fields = {field for name in rejecting for field in Fields(name).evaluate(context).value or ()}
        abbreviated = [field for field in fields if field.startswith(self.keyword)]
        if self.flag and (len(abbreviated) == 1 or self.keyword.removeprefix("no_") in fields):
            return HOLDS
        *some, last = dict.fromkeys(map(_last, rejecting))
        owners = f"{', '.join(some)} or {last}" if some else last
        message = f"{self.keyword} is not a field of {owners}{nearest_hint(self.keyword, fields, 0.75)}"
        return Verdict(False, message, Kind.KEYWORD, f"{self.symbol}.{self.keyword}")


def dataclass_arguments(call: ast.Call, around: ast.AST) -> list[ast.expr]:
    """What a parser is given, also through a variable."""
    given = syntax.keyword(call, "dataclass_types") or next(iter(call.args), None)
    if isinstance(given, ast.Name):
        assignments = (node for node in ast.walk(around) if isinstance(node, ast.Assign | ast.AnnAssign))
        values = [
            node.value
            for node in assignments
            if node.value and given.id in map(syntax.dotted, syntax.targets(node))
        ]
        return syntax.flatten(values or [given])
    return syntax.flatten([given] if given else [])


def _last(symbol: str) -> str:
    return symbol.rpartition(".")[2]


def _dataclasses(context: Context, symbol: str) -> list[str]:
    if not _last(symbol).islower():
        return [symbol]
    found = context.resolver.import_module(symbol)
    source = source_of(context.resolver, found) if isinstance(found, Found) else None
    try:
        tree = syntax.parse(source or "")
    except syntax.UNPARSABLE:
        return [symbol]  # whose own verdict names the cause
    imported = {
        alias.asname or alias.name: f"{node.module}.{alias.name}"
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and not node.level
        for alias in node.names
    }
    calls = (n for n in ast.walk(tree) if isinstance(n, ast.Call) and syntax.last_name(n) == "TrlParser")
    names = (syntax.dotted(node) for call in calls for node in dataclass_arguments(call, tree))
    return list(dict.fromkeys(imported.get(name, f"{symbol}.{name}") for name in names))
