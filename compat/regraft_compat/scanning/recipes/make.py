"""The shell commands in a Makefile, with Make's variables filled in."""

import re
from collections.abc import Iterator

from regraft_compat.disk import Refused
from regraft_compat.scanning.recipes.shell import DEEPEST, UNKNOWN, Budget, one_of

_ASSIGNMENT = re.compile(r"\s*(?:(?:export|override)\s+)*([\w.-]+)\s*(:{0,3}|[?+!])=(.*)", re.DOTALL)
_REFERENCE = re.compile(r"\$(?:\(((?:[^()]|\([^()]*+\))*+)\)|\{([^{}]*+)\}|(.))")


def shell_lines(marked: str) -> Iterator[tuple[int, str]]:
    """Each line of each recipe, with its number."""
    variables, recipes, open_branches = _Variables(), [], 0
    for number, line in _logical_lines(marked):
        if re.match(r"\s*ifn?(eq|def)\b", line):
            open_branches += 1
        elif re.match(r"\s*endif\b", line):
            open_branches -= 1
        elif not line.startswith("\t") and (assignment := _ASSIGNMENT.match(line)):
            name, operator, value = assignment.groups()
            variables.assign(name, operator, value.partition("#")[0].strip(), open_branches > 0)
        elif line[:1].isspace():
            recipes.append((number, line.lstrip().lstrip("@-+")))
        elif rule := re.match(r"[^#:]+:[^#;]*;(.*)", line):
            recipes.append((number, rule[1].lstrip().lstrip("@-+")))
    return ((number, variables.expand(line)) for number, line in recipes)


def _logical_lines(text: str) -> Iterator[tuple[int, str]]:
    continued: list[str] = []
    for number, line in enumerate([*text.split("\n"), ""], 1):
        continued.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            yield number - len(continued) + 1, " ".join(continued)
            continued = []


class _Variables:
    def __init__(self) -> None:
        self._values: dict[str, str] = {}
        self._budget = Budget()

    def assign(self, name: str, operator: str, value: str, in_branch: bool) -> None:
        old = self._values.get(name, "")
        if operator == "?":
            value = old or value
        elif operator == "+":
            value = f"{old} {value}"
        elif operator == "!":
            value = UNKNOWN
        elif operator:  # `:=` expands at once
            value = self.expand(value).replace("$", "$$")
        self._values[name] = self._budget.spend(one_of(old, value) if in_branch else value)

    def expand(self, text: str, inside: tuple[str, ...] = ()) -> str:
        def value(reference: re.Match[str]) -> str:
            name = reference[1] or reference[2] or reference[3]
            if name not in self._values or name in inside:
                return "$" if name == "$" else UNKNOWN
            return self._budget.spend(self.expand(self._values[name], (*inside, name)))

        if len(inside) > DEEPEST:
            raise Refused(f"has variables nested deeper than the limit of {DEEPEST} levels")
        return _REFERENCE.sub(value, text)
