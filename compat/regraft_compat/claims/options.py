"""Whether the dataclasses behind a parser take a recipe's key or a command's flag."""

import ast
import re
from dataclasses import dataclass
from functools import lru_cache

from regraft_compat.claims.evaluation import HOLDS, Claim, Context, Verdict
from regraft_compat.claims.names import Keyword, not_found, source_of
from regraft_compat.errors import Unavailable, nearest_hint
from regraft_compat.kinds import Kind
from regraft_compat.sources.files import Files
from regraft_compat.symbols import syntax
from regraft_compat.symbols.answers import Found, Unknown
from regraft_compat.symbols.signatures import signature_of

_SERVE_PARSERS = re.compile(r"vllm/(engine/arg_utils|entrypoints/(.*/cli_args|cli/serve))\.py")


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


@dataclass(frozen=True, kw_only=True)
class ServeFlag(Claim):
    """`vllm serve` takes the flag. The symbol is the package."""

    keyword: str

    def evaluate(self, context: Context) -> Verdict:
        if not (flags := _serve_flags(context.release.open())):
            return Verdict(None, "the flags of `vllm serve` are not where they used to be", Kind.OPAQUE)
        is_abbreviation = sum(flag.startswith(self.keyword) for flag in flags) == 1
        if is_abbreviation or {self.keyword, self.keyword.removeprefix("no_")} & flags:
            return HOLDS
        message = f"`vllm serve` has no --{self.keyword}{nearest_hint(self.keyword, flags, 0.75)}"
        return Verdict(False, message.replace("_", "-"), Kind.KEYWORD, f"vllm.serve.{self.keyword}")


@lru_cache(8)
def _serve_flags(files: Files) -> set[str]:
    """Those that are given to argparse, and the fields of the front end's dataclasses."""
    flags = set()
    for path in filter(_SERVE_PARSERS.fullmatch, files.paths):
        try:
            nodes = [*ast.walk(syntax.parse(syntax.decode(files.read(path))))]
        except syntax.UNPARSABLE as error:
            raise Unavailable(f"{path} cannot be parsed: {syntax.why_unparsable(error)}") from None
        for node in nodes:
            if isinstance(node, ast.Call) and syntax.last_name(node) == "add_argument":
                flags |= {
                    text.lstrip("-").replace("-", "_") for text in map(syntax.string, node.args) if text
                }
            elif isinstance(node, ast.ClassDef) and path.endswith("cli_args.py"):
                flags |= {syntax.dotted(each.target) for each in node.body if isinstance(each, ast.AnnAssign)}
    return flags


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
