"""The releases that code restricts itself to: by a check that raises, a comment or the `requires` setting."""

import ast
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from fnmatch import fnmatch
from pathlib import Path

from regraft_compat.scanning.files import Tell, comments_in, kind_of, parse_document
from regraft_compat.scanning.guards import (
    Guard,
    Required,
    VersionTest,
    atoms,
    both,
    conjuncts,
    either,
    is_open,
    substitute,
)
from regraft_compat.scanning.values import Location, Restriction
from regraft_compat.symbols import syntax
from regraft_compat.versions import ranges_in_text

# transformers' own checks, each with the requirement that its argument stands for.
CHECKS = {"require_version": "{}", "require_version_core": "{}", "check_min_version": "transformers>={}"}
_COMMENT = re.compile(r"#\s*regraft\s*:\s*requires\b([^#]*)", re.IGNORECASE)


def required_by(text: str, modules: Collection[str], where: object, is_declared: bool = False) -> Guard:
    """For each requirement in the text that is on a tracked package."""
    ranges = {name.replace("-", "_"): each for name, each in ranges_in_text(text).items()}
    tests = (VersionTest(module, "", each) for module, each in ranges.items() if module in modules)
    return both(*(Required(test.module, test, str(where), is_declared) for test in tests))


def passed(exits: Iterable[Guard], where: str) -> Guard:
    """What holds of the releases once a function or a module has been left by one of these ways."""
    whole, found = substitute(either(*exits), lambda atom: getattr(atom, "test", atom)), []
    for part in conjuncts(whole):
        modules = {atom.module if isinstance(atom, VersionTest) else "" for atom in atoms(part)}
        if len(modules) == 1 and "" not in modules and not is_open(part):
            found.append(Required(modules.pop(), part, where))
    return both(*found)


def declared(
    path: Path, root: Path, modules: Collection[str], settings: Mapping[str, str], skip: Tell
) -> Iterator[Restriction]:
    """Each cell and its lines with what they require. No cell stands for the whole file."""
    relative = Path(os.path.relpath(path, root)).as_posix()
    named = [
        (key.partition("::")[2], required_by(text, modules, key, True))
        for key, text in settings.items()
        if any(fnmatch(relative, key.partition("::")[0].rstrip("/") + end) for end in ("", "/*"))
    ]
    comments = [*comments_in(path, _COMMENT)]
    is_code = (named or comments) and kind_of(path, named=True) in ("python", "notebook")
    trees = parse_document(path, lambda problem: None) if is_code else ()
    spans = [
        (cell, node.name, range([*node.decorator_list, node][0].lineno, (node.end_lineno or 0) + 1))
        for cell, tree in trees
        for node in ast.walk(tree)
        if isinstance(node, syntax.Function | ast.ClassDef)
    ]
    for name, guard in named:
        found = [(cell, lines) for cell, own, lines in spans if own == name.rpartition(".")[2]]
        yield from ((cell, lines, guard) for cell, lines in (found if name else [(None, range(0))]))
    for cell, number, lines, match in comments:
        guard = required_by(match[1], modules, where := Location(str(path), cell, number), True)
        if guard is True:
            skip(f"{where}: this comment names no range of a tracked package, as in `requires trl>=1,<2`")
        around = [span for each, _, span in spans if each == cell and lines.start in span]
        yield (cell, min(around, key=len), guard) if around else (None, range(0), guard)
