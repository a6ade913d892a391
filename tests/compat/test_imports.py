"""No files of the harness import each other, also not inside functions or for type checkers."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import regraft_compat

ROOT = Path(regraft_compat.__file__).parent


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))


def test_the_imports_have_no_circle():
    files = {
        ".".join(path.relative_to(ROOT.parent).with_suffix("").parts): path for path in ROOT.rglob("*.py")
    }
    graph = {name: files.keys() & imported(path) for name, path in files.items()}
    assert "regraft_compat.kinds" in graph["regraft_compat.claims.names"]
    assert len([*TopologicalSorter(graph).static_order()]) == len(files)
