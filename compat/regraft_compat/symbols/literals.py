"""What is kept of the value of a module's or a class's variable."""

import ast
from collections.abc import Mapping

from regraft_compat.symbols import syntax
from regraft_compat.symbols.definitions import source_text
from regraft_compat.symbols.facts import Binding

_LONGEST = 200


def read_value(value: ast.expr | None, scope: Mapping[str, Binding]) -> Binding:
    if isinstance(value, ast.Constant):
        return {"default": repr(value.value)[:_LONGEST]}
    if isinstance(value, ast.UnaryOp | ast.BinOp | ast.Tuple) and value.lineno == value.end_lineno:
        return {"default": source_text(value)[:_LONGEST]}
    if isinstance(value, ast.Call) and len(value.args) == 1 and not value.keywords:
        # A mapping that wraps a table, as OrderedDict and transformers' ACT2FN do.
        table = value.args[0]
        if isinstance(table, ast.List) and syntax.last_name(value) in ("dict", "OrderedDict"):
            return _table([next(iter(getattr(pair, "elts", ())), None) for pair in table.elts])
        wrapped = scope.get(syntax.dotted(table), {})
        if "keys" in wrapped:
            return {"keys": [*wrapped["keys"]], "more_keys": wrapped["more_keys"]}
        value = table if isinstance(table, ast.Dict) else value
    return _table(value.keys) if isinstance(value, ast.Dict) else {}


def _table(keys: list[ast.expr | None]) -> Binding:
    texts = [text for text in map(syntax.string, keys) if text is not None]
    return {"keys": texts, "more_keys": len(texts) < len(keys)} if texts else {}


def note_key(table: Binding, key: ast.expr | None) -> None:
    """A later statement of the module adds to a table."""
    if "keys" in table:
        if (text := syntax.string(key)) is None:
            table["more_keys"] = True
        else:
            table["keys"].append(text)
