"""Statements that put code into a model or between micro-batches.

At run time, upstream's own hooks and callbacks are taken to be harmless. That holds only for trained ones.
"""

import ast
import re
from collections.abc import Iterator
from functools import lru_cache

from regraft.rewriting.source import Function
from regraft.upstream.bodies.digests import walk
from regraft.upstream.bodies.outlines import Outline, Statement

_REGISTERS = r"register_\w*hook|add_hook_to_module"
_REPLACED = "forward|generate|backward"
_EVENT = "on_substep_end"
# Most code is passed over by its text, which is much quicker than by its tree.
_HINT = re.compile(rf"{_REGISTERS}|{_EVENT}|setattr|\.(?:{_REPLACED})\b(?!\()")


@lru_cache(maxsize=24)
def intrusions(module: Outline) -> tuple[Statement, ...]:
    statements = dict.fromkeys(statement for found in module.definitions.values() for statement in found)
    return tuple(step for statement in statements for step in _within(statement))


def _within(statement: Statement) -> Iterator[Statement]:
    node = statement.node
    if not any(map(_HINT.search, statement.lines)):
        return
    if isinstance(node, ast.ClassDef | Function) and node.name != _EVENT:
        for step in statement.module.statements(node.body, statement.conditions):
            yield from _within(step)
    elif any(map(_intrudes, walk(node))):
        yield statement


def _intrudes(node: ast.AST) -> bool:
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
