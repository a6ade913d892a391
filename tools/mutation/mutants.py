"""Draw mutants from the lines of TRL that really ran. What is expected of each does not come from `check`."""

import ast
import random
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from textwrap import indent
from typing import Literal

from regraft.rewriting.source import first_line
from regraft.trainers import TRAINERS
from regraft.upstream import views
from tools.mutation.edits import coupled, edited
from tools.mutation.refactorings import refactored
from tools.mutation.training import Coverage, Line

Expected = Literal["green", "not green", "broken", "anything"]  # of `regraft check`
_EDITABLE = (ast.Assign, ast.AugAssign, ast.Return, ast.Expr, ast.If)


@dataclass(frozen=True)
class Mutant:
    kind: str
    what: str
    texts: dict[str, str]  # of the files that change
    trainer: str  # one that it can affect
    expected: Expected = "anything"
    is_harmless: bool = False  # by construction, stock trains as it did before


class Mutator:
    def __init__(self, root: Path, coverage: dict[str, Coverage]) -> None:
        self._coverage, self._trainers = coverage, sorted(coverage)
        paths = {path for each in coverage.values() for path, _ in each.lines}
        self._texts = {path: (root / path).read_text("utf-8") for path in sorted(paths)}

    def draw(self, seed: int, number: int) -> Mutant:
        kinds = (
            *(self._edit, self._rename_some, self._cosmetic, self._refactoring, self._coupling),
            *(self._edit_in_step, self._refactoring, self._rename_all, self._coupling, self._refactoring),
        )
        draw = random.Random(f"{seed} {number}")
        return kinds[number % len(kinds)](draw.choice(self._trainers), draw)

    def _statements(self, lines: Collection[Line]) -> list[tuple[str, ast.stmt]]:
        return [
            (path, node)
            for path, text in self._texts.items()
            for node in _nodes(text)
            if isinstance(node, _EDITABLE) and (path, node.lineno) in lines
        ]

    def _edit(self, trainer: str, draw: random.Random, lines: set[Line] | None = None) -> Mutant:
        path, statement = draw.choice(self._statements(lines or self._coverage[trainer].lines))
        node, text = edited(statement, draw)
        return self._changed("edit", trainer, (path, statement.lineno), node, text)

    def _edit_in_step(self, trainer: str, draw: random.Random) -> Mutant:
        return self._edit(trainer, draw, self._coverage[trainer].in_step)

    def _coupling(self, trainer: str, draw: random.Random) -> Mutant:
        tensors = self._coverage[trainer].tensors
        choices = [
            (path, statement, name.id)
            for path, statement in self._statements(tensors)
            if isinstance(statement, ast.Assign)
            for name in getattr(statement.targets[0], "elts", statement.targets)
            if isinstance(name, ast.Name) and name.id in tensors[path, statement.lineno]
        ]
        path, statement, variable = draw.choice(choices)
        text = coupled(statement, variable, draw)
        return self._changed("coupling", trainer, (path, statement.lineno), statement, text)

    def _changed(self, kind: str, trainer: str, line: Line, node: ast.AST, text: str) -> Mutant:
        what, texts = f"{line[0]}:{line[1]}: {text}", {line[0]: _replaced(self._texts[line[0]], [node], text)}
        if line in self._coverage[trainer].in_loss:
            return Mutant(f"{kind} in the loss", what, texts, trainer, "not green")
        return Mutant(f"{kind} elsewhere", what, texts, trainer)

    def _refactoring(self, trainer: str, draw: random.Random) -> Mutant:
        """In the loss, where nearly every edit changes source that an optimization relies on."""
        path, statement = draw.choice(self._statements(self._coverage[trainer].in_loss))
        function = _function_around(self._texts[path], statement.lineno)
        name, text = refactored(function, statement, draw)
        lines = self._texts[path].split("\n")
        lines[first_line(function) - 1 : function.end_lineno] = [indent(text, " " * function.col_offset)]
        what = f"{name} at {path}:{statement.lineno}, in {function.name}"
        return Mutant("refactoring", what, {path: "\n".join(lines)}, trainer, is_harmless=True)

    def _rename_all(self, trainer: str, draw: random.Random) -> Mutant:
        path, name, is_read = self._attribute(trainer, draw)
        if not re.search(rf"\b{name} ?(=|:|\(self)", self._texts[path] + self._config(trainer)):
            return self._rename_all(trainer, draw)  # it is transformers'
        renamed = {file: re.sub(rf"\b{name}\b", f"{name}_v2", text) for file, text in self._texts.items()}
        texts = {file: text for file, text in renamed.items() if text != self._texts[file]}
        if is_read:
            return Mutant("rename of what regraft reads", name, texts, trainer, "broken")
        return Mutant("other rename", name, texts, trainer)

    def _rename_some(self, trainer: str, draw: random.Random) -> Mutant:
        path, name, _ = self._attribute(trainer, draw)
        holder = draw.choice(sorted({ast.unparse(use.value) for use in _uses(self._texts[path])[name]}))
        uses = [use for use in _uses(self._texts[path])[name] if ast.unparse(use.value) == holder]
        chosen = draw.sample(uses, draw.randint(1, max(1, len(uses) - 1)))
        texts = {path: _replaced(self._texts[path], chosen, f"{holder}.{name}_v2")}
        what = f"{holder}.{name} at {path}:{','.join(str(use.lineno) for use in chosen)}"
        if _is_read(trainer, holder, name):
            return Mutant("partial rename of what regraft reads", what, texts, trainer, "broken")
        return Mutant("other partial rename", what, texts, trainer)

    def _attribute(self, trainer: str, draw: random.Random) -> tuple[str, str, bool]:
        """Half of the time, one that regraft reads, if it reads any of this trainer's."""
        is_read = {
            name: any(_is_read(trainer, ast.unparse(use.value), name) for use in uses)
            for name, uses in sorted(_uses(self._texts[_path(trainer)]).items())
        }
        wanted = draw.random() < 0.5 and any(is_read.values())
        return _path(trainer), draw.choice([name for name in is_read if is_read[name] == wanted]), wanted

    def _config(self, trainer: str) -> str:
        return self._texts.get(f"trl/trainer/{trainer}_config.py", "")

    def _cosmetic(self, trainer: str, draw: random.Random) -> Mutant:
        path, number = draw.choice(sorted(self._coverage[trainer].in_loss))
        text = self._texts[path]
        function = _function_around(text, number)
        start, inner = first_line(function.body[0]), " " * function.body[0].col_offset
        top, outer = first_line(function), " " * function.col_offset
        if path not in map(_path, self._trainers):  # another class counts whole: torch may call any method
            top, outer = text.count("\n") + 1, ""
        parameter = draw.choice(function.args.args)
        choices = {
            "comment": lambda: _inserted(text, start, f"{inner}# A remark.\n"),
            "docstring": lambda: _inserted(text, start, f'{inner}"""Other words."""\n'),
            "annotation": lambda: _replaced(text, [parameter], f"{parameter.arg}: object"),
            "formatting": lambda: ast.unparse(ast.parse(text)) + "\n",
            "line endings": lambda: text.replace("\n", "\r\n"),
            "unused function": lambda: _inserted(
                text, top, f"{outer}def _unused(self):\n{outer}    return 1\n"
            ),
        }
        name = draw.choice(sorted(choices))
        what, texts = f"{name}: {function.name} in {path}", {path: choices[name]()}
        return Mutant("cosmetic", what, texts, trainer, "green", is_harmless=True)


def _function_around(text: str, line: int) -> ast.FunctionDef:
    functions = (node for node in _nodes(text) if isinstance(node, ast.FunctionDef))
    return next(node for node in functions if node.lineno <= line <= (node.end_lineno or 0))


def _path(trainer: str) -> str:
    return TRAINERS[trainer].target.rpartition(".")[0].replace(".", "/") + ".py"


def _is_read(trainer: str, holder: str, name: str) -> bool:
    spec = TRAINERS[trainer]
    owner = spec.trainer_class if holder == "self" else spec.config_class
    return f"trl.{owner}.{name}" in dict(views.attributes())


@cache
def _nodes(text: str) -> list[ast.AST]:
    return list(ast.walk(ast.parse(text)))


@cache
def _uses(text: str) -> dict[str, list[ast.Attribute]]:
    """Of the trainer's attributes and its config's. Not in f-strings, where Python 3.11 misplaces them."""
    quoted = {inner for node in _nodes(text) if isinstance(node, ast.JoinedStr) for inner in ast.walk(node)}
    classes = (node for node in _nodes(text) if isinstance(node, ast.ClassDef))
    trainer = next(node for node in classes if node.name.endswith("Trainer"))
    found: dict[str, list[ast.Attribute]] = {}
    for node in (node for node in ast.walk(trainer) if isinstance(node, ast.Attribute)):
        if ast.unparse(node.value) in ("self", "args", "self.args") and node not in quoted:
            found.setdefault(node.attr, []).append(node)
    return found


def _replaced(text: str, nodes: Iterable[ast.AST], new: str) -> str:
    lines = text.encode().splitlines(keepends=True)  # `ast` counts columns in bytes
    spans = [
        [getattr(node, at) for at in ("lineno", "col_offset", "end_lineno", "end_col_offset")]
        for node in nodes
    ]
    for first, start, last, end in sorted(spans, reverse=True):
        lines[first - 1 : last] = [lines[first - 1][:start] + new.encode() + lines[last - 1][end:]]
    return b"".join(lines).decode()


def _inserted(text: str, line: int, new: str) -> str:
    lines = text.split("\n")
    return "\n".join([*lines[: line - 1], new + lines[line - 1], *lines[line:]])
