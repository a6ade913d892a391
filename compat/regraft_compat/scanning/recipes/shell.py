"""The commands of a shell script, with its variables filled in. Nothing is run.

Each flag is marked with its line before the script is parsed, so that it keeps the line through
variables, arrays and quoted commands.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import tree_sitter
import tree_sitter_bash
from tree_sitter import Node

from regraft_compat.scanning.recipes.reading import Refused

UNKNOWN = "\ue002"  # stands for text that is known only when the script runs
MOST_TEXT = 4 << 20  # characters that variables may expand to, in all
DEEPEST = 100
_FLAG = re.compile("--\ue000(\\d+)\ue001([\\w-]+)(?:=(.*))?", re.DOTALL)
_MARK = re.compile("\ue000\\d+\ue001")
_BRANCHES = ("if_statement", "case_statement", "list")
_EXPANSIONS = ("simple_expansion", "expansion")
_COMPUTED = ("command_substitution", "process_substitution", "arithmetic_expansion")
_RUNS_ITS_ARGUMENT = {"sh", "bash", "zsh", "eval", "ssh", "sbatch", "tmux", "screen", "su"}


@dataclass(frozen=True)
class Command:
    words: list[str]
    line: int


@dataclass(frozen=True)
class Flag:
    name: str
    line: int
    value: str | None  # after an equals sign


def as_flag(word: str) -> Flag | None:
    flag = _FLAG.fullmatch(word)
    return Flag(flag[2], int(flag[1]), flag[3]) if flag else None


def unmarked(word: str) -> str:
    return _MARK.sub("", word)


def with_marks(text: str) -> str:
    lines = enumerate(text.split("\n"), 1)
    return "\n".join(re.sub(r"(?<![\w-])--(?=\w)", f"--\ue000{n}\ue001", line.rstrip()) for n, line in lines)


def one_of(old: str, new: str) -> str:
    """The value of a variable that a branch may have changed. The flags of both are checked."""
    if old in new or not old:
        return new
    return f"{old} {new}" if all(not v or v.lstrip().startswith("--") for v in (old, new)) else UNKNOWN


class Budget:
    """Variables that double each other must not fill the memory."""

    def __init__(self) -> None:
        self._left = MOST_TEXT

    def spend(self, text: str) -> str:
        self._left -= len(text) + 1
        if self._left < 0:
            raise Refused(f"has variables that expand to more than the limit of {MOST_TEXT >> 20} MiB")
        return text


@cache
def _parser() -> tree_sitter.Parser:
    return tree_sitter.Parser(tree_sitter.Language(tree_sitter_bash.language()))


class Shell:
    def __init__(self) -> None:
        self.unparsed: list[int] = []  # lines with flags on which the grammar gave up
        self._variables: dict[str, str] = {}
        self._budget = Budget()
        self._depth = 0

    def commands(self, marked: str, first_line: int = 1) -> list[Command]:
        root = _parser().parse(marked.encode(errors="replace") + b"\n").root_node
        return list(self._walk(root, first_line, in_branch=False))

    def _walk(self, node: Node, first_line: int, in_branch: bool) -> Iterator[Command]:
        line = first_line + node.start_point.row
        if self._depth > DEEPEST:
            raise Refused(f"is nested deeper than the limit of {DEEPEST} levels")
        self._depth += 1
        if node.is_error and _MARK.search(_source(node)):
            self.unparsed.append(line)
        if node.type == "variable_assignment":
            self._assign(node, in_branch)
        elif node.type == "for_statement":
            self._variables.pop(_source(node.child_by_field_name("variable")), None)
        elif node.type == "command":
            yield from self._command(node, line)
        elif node.type == "heredoc_redirect" and _holds_commands(node):
            body = next((child for child in node.children if child.type == "heredoc_body"), None)
            yield from self._quoted(self._text(body), first_line + body.start_point.row) if body else ()
        for child in _parts(node):
            if (node.type, child.type) != ("command", "variable_assignment"):  # as in `A=1 python`
                yield from self._walk(child, first_line, in_branch or node.type in _BRANCHES)
        self._depth -= 1

    def _command(self, node: Node, line: int) -> Iterator[Command]:
        parts = [*node.children_by_field_name("name"), *node.children_by_field_name("argument")]
        if node.parent and node.parent.type == "redirected_statement":
            for redirect in node.parent.children_by_field_name("redirect"):
                parts += redirect.children_by_field_name("destination")[1:]  # words after `> log`
        words = [word for part in parts for word in self._words(part)]
        if words[:1] == ["eval"]:
            words = ["eval", " ".join(words[1:])]
        if words:
            yield Command(words, line)
        if any(word.rpartition("/")[2] in _RUNS_ITS_ARGUMENT for word in words):
            for word in words:
                flag = as_flag(word)
                if len((text := flag.value or "" if flag else word).split()) > 1:
                    yield from self._quoted(text, line)

    def _quoted(self, text: str, line: int) -> list[Command]:
        return self.commands(self._budget.spend(text), line)

    def _assign(self, node: Node, in_branch: bool) -> None:
        name, value = _source(node.child_by_field_name("name")), node.child_by_field_name("value")
        old, new = self._variables.get(name, ""), self._text(value) if value else ""
        if any(child.type == "+=" for child in node.children):
            new = self._budget.spend(old + new)
        self._variables[name] = self._budget.spend(one_of(old, new)) if in_branch else new

    def _words(self, node: Node) -> list[str]:
        if node.type == "command_name":
            node = node.children[0]
        is_split = node.type in _EXPANSIONS or any(
            child.type in _EXPANSIONS and (node.type != "string" or "[@]" in _source(child))
            for child in node.children
        )
        return self._text(node).split() if is_split else [self._text(node)]

    def _text(self, node: Node) -> str:
        if node.type in _EXPANSIONS:
            return self._budget.spend(self._expand(node))
        if node.type in _COMPUTED:
            return UNKNOWN
        if node.type == "array":
            words = (self._text(child) for child in node.named_children if child.type != "comment")
            return f" {' '.join(words)} "
        if node.type == "raw_string":
            return _source(node)[1:-1]
        pieces, source, done = [], node.text or b"", 0
        for child in node.named_children:
            pieces += [_unescaped(source[done : child.start_byte - node.start_byte]), self._text(child)]
            done = child.end_byte - node.start_byte
        text = "".join([*pieces, _unescaped(source[done:])])
        return text[1:-1] if node.type == "string" else text

    def _expand(self, node: Node) -> str:
        plain = re.fullmatch(r"\s*\$\{?(\w+)(?:\[[@*]\])?(?:\}?|(:?[-=+]).*\})", _source(node), re.DOTALL)
        if not plain:
            return UNKNOWN
        name, operator = plain.groups()
        if operator and (operator.endswith("+") or name not in self._variables):
            return " ".join(map(self._text, node.named_children[1:]))
        return self._variables.get(name, UNKNOWN)


def _parts(node: Node) -> list[Node]:
    """A long `a && b && c` is a deep tree, and no nesting."""
    parts = node.named_children
    while node.type == "list" and parts and parts[0].type == "list":
        parts[:1] = parts[0].named_children
    return parts


def _holds_commands(heredoc: Node) -> bool:
    """It is given to a shell or to Slurm, or written out as a script."""
    head = _source(heredoc.parent).partition("\n")[0]
    return bool(re.search(r"\b(sh|bash|sbatch|slurm|ssh|srun)\b", head))


def _source(node: Node | None) -> str:
    return (node.text or b"").decode(errors="replace") if node else ""


def _unescaped(source: bytes) -> str:
    return re.sub(r'\\\n|\\([$"`\\])', r"\1", source.decode(errors="replace"))
