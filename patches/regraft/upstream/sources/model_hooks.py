"""Statements that put code into a model or between micro-batches.

Upstream's own hooks and callbacks are taken to be harmless, which holds only in a validated release.
"""

import ast
import re
from collections.abc import Iterator
from functools import lru_cache

from regraft.rewriting.source import Function
from regraft.upstream.sources.digests import walk
from regraft.upstream.sources.outlines import Outline, Statement

_REGISTERS = r"register_\w*hook|add_hook_to_module"
_REPLACED = "forward|generate|backward"
_EVENT = "on_substep_end"
# Most code is passed over by its text, which is much quicker than by its tree.
_HINT = re.compile(rf"{_REGISTERS}|{_EVENT}|setattr|\.(?:{_REPLACED})\b(?!\()")


@lru_cache(maxsize=24)
def hook_statements(module: Outline) -> tuple[Statement, ...]:
    statements = dict.fromkeys(statement for found in module.definitions.values() for statement in found)
    return tuple(step for statement in statements for step in _within(statement))


def _within(statement: Statement) -> Iterator[Statement]:
    node = statement.node
    if not any(map(_HINT.search, statement.lines)):
        return
    if isinstance(node, ast.ClassDef | Function) and node.name != _EVENT:
        for step in statement.module.statements(node.body, statement.conditions):
            yield from _within(step)
    elif any(map(_adds_hook, walk(node))):
        yield statement


def _adds_hook(node: ast.AST) -> bool:
    match node:
        case ast.FunctionDef(name):
            return name == _EVENT
        case ast.Call(ast.Name("setattr"), [_, ast.Constant(str(name)), _]):
            return bool(re.fullmatch(_REPLACED, name))
        case ast.Attribute(_, name, ast.Store()):
            return bool(re.fullmatch(_REPLACED, name))
        case ast.Attribute(_, name) | ast.Name(name):
            return bool(re.fullmatch(_REGISTERS, name))
    return False
