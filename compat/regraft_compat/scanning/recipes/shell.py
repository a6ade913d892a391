"""The commands of a shell script, with its variables filled in. Nothing is run.

Each flag is marked with its line before the script is parsed, so that it keeps the line through
variables, arrays and quoted commands.
"""

import re
from collections import ChainMap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from itertools import takewhile

import tree_sitter
import tree_sitter_bash
from tree_sitter import Node

from regraft_compat.disk import Refused

UNKNOWN = "\ue002"  # stands for text that is known only when the script runs
MOST_TEXT = 4 << 20  # characters that variables may expand to, in all
DEEPEST = 100
_FLAG = re.compile("--\ue000(\\d+)\ue001([\\w-]+)(?:=(.*))?", re.DOTALL)
_MARK = re.compile("\ue000\\d+\ue001")
_ALTERNATIVES = ("elif_clause", "else_clause", "case_item")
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
    value: str | None


def as_flag(word: str) -> Flag | None:
    flag = _FLAG.fullmatch(word)
    return Flag(flag[2], int(flag[1]), flag[3]) if flag else None


def unmarked(word: str) -> str:
    return _MARK.sub("", word)


def with_marks(text: str) -> str:
    lines = enumerate(re.sub(r"`#[^`\n]*`", "", text).split("\n"), 1)  # comments among arguments
    return "\n".join(re.sub(r"(?<![\w-])--(?=\w)", f"--\ue000{n}\ue001", line.rstrip()) for n, line in lines)


def one_of(old: str, new: str) -> str:
    """The value of a variable that a branch may have changed. The flags of both are checked."""
    if not old or old == new:
        return new
    pairs = zip(old.split(), new.split(), strict=False)
    shared = [word for word, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
    rests = [" ".join(value.split()[len(shared) :]) for value in (old, new)]
    are_arguments = any(word.endswith(".py") for word in shared) or old.lstrip().startswith("--")
    if are_arguments or all(not rest or rest.startswith("--") for rest in rests):
        return f"{old} {rests[1]}"
    return " ".join([*shared, UNKNOWN])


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
        self._variables: ChainMap[str, str] = ChainMap({"@": ""})
        self._functions: dict[str, tuple[Node, int]] = {}  # each body, with the first line of its script
        self._budget = Budget()
        self._depth = 0

    def commands(self, marked: str, first_line: int = 1) -> list[Command]:
        root = _parser().parse(marked.encode(errors="replace") + b"\n").root_node
        return list(self._walk(root, first_line))

    def _walk(self, node: Node, first_line: int, trailing: Sequence[Node] = ()) -> Iterator[Command]:
        """`trailing` are the words after a redirection, which belong to the last command before it."""
        if self._depth > DEEPEST:
            raise Refused(f"is nested deeper than the limit of {DEEPEST} levels")
        self._depth += 1
        line, parts = first_line + node.start_point.row, _parts(node)
        if node.is_error and _MARK.search(_source(node)):
            self.unparsed.append(line)
        if node.type == "variable_assignment":
            self._assign(node)
        elif node.type == "function_definition" and (body := node.child_by_field_name("body")):
            self._functions[_source(node.child_by_field_name("name"))] = body, first_line
        elif node.type == "for_statement":
            self._variables[_source(node.child_by_field_name("variable"))] = UNKNOWN
        elif node.type == "command":
            yield from self._command(node, line, trailing)
            parts = [part for part in parts if part.type != "variable_assignment"]  # as in `A=1 python`
        if node.type == "redirected_statement":
            yield from self._redirected(node, first_line)
        elif node.type in ("if_statement", "case_statement", "list"):
            yield from self._branches(parts, first_line, trailing)
        else:
            for part in parts:
                yield from self._walk(part, first_line, trailing if part == parts[-1] else ())
        self._depth -= 1

    def _branches(self, parts: list[Node], first_line: int, trailing: Sequence[Node]) -> Iterator[Command]:
        branches = [[part for part in parts if part.type not in _ALTERNATIVES]]
        branches += [[part] for part in parts if part.type in _ALTERNATIVES]
        before, options = self._variables, dict[str, list[str]]()
        for branch in branches:
            self._variables = before.new_child()
            for part in branch:
                yield from self._walk(part, first_line, trailing if part == parts[-1] else ())
            for name, value in self._variables.maps[0].items():
                options.setdefault(name, []).append(value)
        self._variables = before
        for name, values in options.items():
            is_replaced = len(values) == len(branches) and parts[-1].type == "else_clause"
            merged = "" if is_replaced else before.get(name, "")
            before[name] = reduce(lambda old, new: self._budget.spend(one_of(old, new)), values, merged)

    def _redirected(self, node: Node, first_line: int) -> Iterator[Command]:
        redirects = node.children_by_field_name("redirect")
        trailing = [word for each in redirects for word in each.children_by_field_name("destination")[1:]]
        for part in node.named_children:
            yield from self._walk(part, first_line, () if part in redirects else trailing)
        if body := _here_document(node):
            head = _source(node).partition("\n")[0]
            if variable := re.match(r"read .*?(\w+) *<<", head):
                self._variables[variable[1]] = self._text(body)
            elif re.search(r"\b(sh|bash|sbatch|slurm|ssh|srun)\b", head):  # run, or written as a script
                yield from self._quoted(self._text(body), first_line + body.start_point.row)

    def _command(self, node: Node, line: int, trailing: Sequence[Node]) -> Iterator[Command]:
        parts = [*node.children_by_field_name("name"), *node.children_by_field_name("argument"), *trailing]
        words = [word for part in parts for word in self._words(part)]
        if words[:1] == ["eval"]:
            words = ["eval", " ".join(words[1:])]
        if words:
            yield Command(words, line)
        if any(map(as_flag, words)) and words[0] in self._functions:
            yield from self._call(words[0], words[1:])
        if any(word.rpartition("/")[2] in _RUNS_ITS_ARGUMENT for word in words):
            for word in words:
                flag = as_flag(word)
                if len((text := flag.value or "" if flag else word).split()) > 1:
                    yield from self._quoted(text, line)

    def _call(self, name: str, arguments: list[str]) -> Iterator[Command]:
        body, first_line = function = self._functions.pop(name)  # so that it does not call itself
        self._budget.spend(_source(body))
        given = {str(place): word for place, word in enumerate(arguments, 1)} | {"@": " ".join(arguments)}
        self._variables = self._variables.new_child(given)
        yield from self._walk(body, first_line)
        self._variables, self._functions[name] = self._variables.parents, function

    def _quoted(self, text: str, line: int) -> list[Command]:
        return self.commands(self._budget.spend(text), line)

    def _assign(self, node: Node) -> None:
        name, value = _source(node.child_by_field_name("name")), node.child_by_field_name("value")
        old, new = self._variables.get(name, ""), self._text(value) if value else ""
        if any(child.type == "+=" for child in node.children):
            new = self._budget.spend(old + new)
        self._variables[name] = new

    def _words(self, node: Node) -> list[str]:
        if node.type == "command_name":
            node = node.children[0]
        is_split = node.type in _EXPANSIONS or any(
            child.type in _EXPANSIONS and (node.type != "string" or "@" in _source(child))
            for child in node.children
        )
        return self._text(node).split() if is_split else [self._text(node)]

    def _text(self, node: Node) -> str:
        if node.type in _EXPANSIONS:
            return self._budget.spend(self._expand(node))
        if node.type in _COMPUTED:
            is_cat = re.match(rb"\$\(\s*cat *<<", node.text or b"")
            body = _here_document(node.named_children[0]) if is_cat else None
            return self._text(body) if body else UNKNOWN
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
        plain = re.fullmatch(r"\s*\$\{?(\w+|@)(?:\[[@*]\])?(?:\}?|(:?[-=+]).*\})", _source(node), re.DOTALL)
        if not plain:
            return UNKNOWN
        name, operator = plain.groups()
        if operator and (operator.endswith("+") or name not in self._variables):
            return " ".join(map(self._text, node.named_children[1:]))
        return self._variables.get(name, UNKNOWN)


def _parts(node: Node) -> list[Node]:
    """A long `a && b && c` is a deep tree, and no nesting."""
    later: list[Node] = []
    while node.type == "list" and node.named_children[0].type == "list":
        node, *rest = node.named_children
        later += reversed(rest)
    return [*node.named_children, *reversed(later)]


def _here_document(statement: Node) -> Node | None:
    parts = (part for redirect in statement.named_children for part in redirect.named_children)
    return next((part for part in parts if part.type == "heredoc_body"), None)


def _source(node: Node | None) -> str:
    return (node.text or b"").decode(errors="replace") if node else ""


def _unescaped(source: bytes) -> str:
    return re.sub(r'\\\n|\\([$"`\\])', r"\1", source.decode(errors="replace"))
