import ast

import pytest

from regraft.rewriting.matching import find
from rewriting.snippets import source


def hits(anchor, body):
    return len(find(anchor, source(f"def f():\n    {body}\n").tree))


@pytest.mark.parametrize(
    ("anchor", "body"),
    [
        ("g(a, b=1)", "g(\n a,  # why\n b=1,\n)"),
        ("g(a=1, b=2)", "g(b=2, a=1)"),
        ('d["k"]', "d[('k')]"),
        ("x = 1000", "x = 1_000"),
        ("g($x, $x)", "g(a.b, a.b)"),
        ("g($_, $_)", "g(1, 2)"),
        ("g(a, $*rest)", "g(a)"),
        ("g(a, k=1, $*rest)", "g(a, b, j=2, k=1, **more)"),
        ("x = 1\ny = 2", "w = 0\n    x = 1\n\n    # between\n    y = 2"),
        ("return $x", "try: pass\n    finally:\n        return 1"),
        ("g($x)", "g(g(1))"),  # of two that overlap, the outer
    ],
)
def test_matches_once(anchor, body):
    assert hits(anchor, body) == 1


@pytest.mark.parametrize(
    ("anchor", "body"),
    [
        ("g(a)", "pass  # g(a)"),
        ("g(a)", "'g(a)'"),
        ("g(a)", "g(a, b)"),
        ("g(a)", "g(a, k=1)"),
        ("g(a, k=1)", "g(a, j=1)"),
        ("g(a, b)", "g(b, a)"),
        ("g(1)", "g(True)"),
        ("g(1)", "g(1.0)"),
        ("g($x, $x)", "g(a, b)"),
        ("g($x)", "g(*a)"),
        ("x", "x = 1"),
        ("x = 1\ny = 2", "x = 1\n    z = 0\n    y = 2"),
        ("if b:\n    g()", "if a: pass\n    elif b: g()"),
    ],
)
def test_does_not_match(anchor, body):
    assert hits(anchor, body) == 0


def test_defaults_and_other_functions_are_not_searched():
    text = "def before(): g()\ndef f(x=g()): pass\ndef after(): g()\n"
    assert find("g()", source(text).tree) == []


def test_captures():
    [match] = find("g($first, k=$k, $*rest)", source("def f(): g(a + 1, b, j=2, k=c.d)").tree)
    assert ast.unparse(match.captures["first"]) == "a + 1"
    assert ast.unparse(match.captures["k"]) == "c.d"
    assert [ast.unparse(part) for part in match.captures["rest"]] == ["b", "j=2"]
