"""Draw mutants from the lines of TRL that really ran. What is expected of each does not come from `check`."""

import ast
import random
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

from regraft.trainers import TRAINERS
from regraft.upstream import views
from tools.mutation.edits import edited
from tools.mutation.training import Coverage

Expected = Literal["green", "not green", "broken", "green only if the run is the same"]
_EDITABLE = (ast.Assign, ast.AugAssign, ast.Return, ast.Expr, ast.If)


@dataclass(frozen=True)
class Mutant:
    kind: str
    what: str
    texts: dict[str, str]  # of the files that change
    trainers: list[str]  # that it can affect
    expected: Expected = "green only if the run is the same"


class Mutator:
    def __init__(self, root: Path, coverage: Coverage) -> None:
        self._coverage = coverage
        self._texts = {path: (root / path).read_text("utf-8") for path, _ in sorted(coverage.trainers)}
        self._trainers = sorted(set().union(*coverage.trainers.values()))
        self._statements = [
            (path, node)
            for path, text in self._texts.items()
            for node in _nodes(text)
            if isinstance(node, _EDITABLE) and (path, node.lineno) in coverage.trainers
        ]

    def draw(self, seed: int, number: int) -> Mutant:
        kinds = (self._edit, self._rename_some, self._harmless, self._edit, self._rename_all)
        return kinds[number % len(kinds)](random.Random(f"{seed} {number}"))

    def _edit(self, draw: random.Random) -> Mutant:
        path, statement = draw.choice(self._statements)
        node, text = edited(statement, draw)
        line, texts = (path, statement.lineno), {path: _replaced(self._texts[path], [node], text)}
        what, trainers = f"{path}:{line[1]}: {text}", sorted(self._coverage.trainers[line])
        if line in self._coverage.in_loss:
            return Mutant("edit in the loss", what, texts, trainers, "not green")
        return Mutant("edit elsewhere", what, texts, trainers)

    def _rename_all(self, draw: random.Random) -> Mutant:
        trainer, path, name, is_read = self._attribute(draw)
        if not re.search(rf"\b{name} ?(=|:|\(self)", self._texts[path] + self._config(trainer)):
            return self._rename_all(draw)  # it is transformers'
        renamed = {file: re.sub(rf"\b{name}\b", f"{name}_v2", text) for file, text in self._texts.items()}
        texts = {file: text for file, text in renamed.items() if text != self._texts[file]}
        if is_read:
            return Mutant("rename of what regraft reads", name, texts, [trainer], "broken")
        trainers = [each for each in self._trainers if _path(each) in texts]
        return Mutant("other rename", name, texts, trainers)

    def _rename_some(self, draw: random.Random) -> Mutant:
        trainer, path, name, _ = self._attribute(draw)
        holder = draw.choice(sorted({ast.unparse(use.value) for use in _uses(self._texts[path])[name]}))
        uses = [use for use in _uses(self._texts[path])[name] if ast.unparse(use.value) == holder]
        chosen = draw.sample(uses, draw.randint(1, max(1, len(uses) - 1)))
        texts = {path: _replaced(self._texts[path], chosen, f"{holder}.{name}_v2")}
        what = f"{holder}.{name} at {path}:{','.join(str(use.lineno) for use in chosen)}"
        if _is_read(trainer, holder, name):
            return Mutant("partial rename of what regraft reads", what, texts, [trainer], "broken")
        return Mutant("other partial rename", what, texts, [trainer])

    def _attribute(self, draw: random.Random) -> tuple[str, str, str, bool]:
        """Half of the time, one that regraft reads."""
        trainer, wanted = draw.choice(self._trainers), draw.random() < 0.5
        names = [
            name
            for name, uses in sorted(_uses(self._texts[_path(trainer)]).items())
            if any(_is_read(trainer, ast.unparse(use.value), name) for use in uses) == wanted
        ]
        return trainer, _path(trainer), draw.choice(names), wanted

    def _config(self, trainer: str) -> str:
        return self._texts.get(f"trl/trainer/{trainer}_config.py", "")

    def _harmless(self, draw: random.Random) -> Mutant:
        path, number = draw.choice(sorted(self._coverage.in_loss))
        text = self._texts[path]
        functions = (node for node in _nodes(text) if isinstance(node, ast.FunctionDef))
        function = next(node for node in functions if node.lineno <= number <= (node.end_lineno or 0))
        first, indent = function.body[0], " " * function.body[0].col_offset
        start = min(node.lineno for node in (first, *getattr(first, "decorator_list", ())))
        top = min(node.lineno for node in (function, *function.decorator_list))
        outer = " " * function.col_offset
        if path not in map(_path, self._trainers):  # another class counts whole: torch may call any method
            top, outer = text.count("\n") + 1, ""
        parameter = draw.choice(function.args.args)
        choices = {
            "comment": lambda: _inserted(text, start, f"{indent}# A remark.\n"),
            "docstring": lambda: _inserted(text, start, f'{indent}"""Other words."""\n'),
            "annotation": lambda: _replaced(text, [parameter], f"{parameter.arg}: object"),
            "formatting": lambda: ast.unparse(ast.parse(text)) + "\n",
            "line endings": lambda: text.replace("\n", "\r\n"),
            "unused function": lambda: _inserted(
                text, top, f"{outer}def _unused(self):\n{outer}    return 1\n"
            ),
        }
        what = draw.choice(sorted(choices))
        return Mutant("harmless", f"{what}: {function.name} in {path}", {path: choices[what]()}, [], "green")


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
