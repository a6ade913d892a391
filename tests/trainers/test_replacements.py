"""A replacement is a string, so no linter sees what it calls. These tests do, for every release's rules."""

import ast
import functools
import inspect

import pytest

from regraft.features.controls.background import SideChannel
from regraft.patching import PATCHES, Hooks
from regraft.rewriting.declarations import HOOKS
from regraft.rewriting.matching import WILDCARD

RULES = [rule for patch in PATCHES for rule in patch.rules]


@pytest.fixture(autouse=True)
def side_channel(monkeypatch):
    """Only a prefetch thread has one."""
    monkeypatch.setattr(Hooks().controls.thread, "channel", object.__new__(SideChannel))


def verify(replacement):
    """Raise AttributeError for a hook that does not exist, and TypeError for a call that does not fit."""
    tree = ast.parse(WILDCARD.sub(lambda found: "**rest" if found[1] else "one", replacement))
    for node in ast.walk(tree):
        hook(node)
        if isinstance(node, ast.Call) and (function := hook(node.func)):
            positional = [None for argument in node.args if not isinstance(argument, ast.Starred)]
            named = {keyword.arg: None for keyword in node.keywords if keyword.arg}
            is_spread = len(positional) + len(named) < len(node.args) + len(node.keywords)
            signature = inspect.signature(function)
            (signature.bind_partial if is_spread else signature.bind)(*positional, **named)


def hook(node):
    if isinstance(node, ast.Attribute):
        root, *names = ast.unparse(node).split(".")
        if root == HOOKS and all(name.isidentifier() for name in names):
            return functools.reduce(getattr, names, Hooks())
    return None


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
def test_every_hook_exists_and_accepts_its_arguments(rule):
    verify(rule.replacement)


@pytest.mark.parametrize(
    ("replacement", "error"),
    [
        ("_regraft.nosuch.typo(self)", AttributeError),
        ("_regraft.online.regruop(self, $batch)", AttributeError),
        ("if _regraft.controls.thread.chanel:\n    return", AttributeError),
        ("_regraft.online.regroup($batch)", TypeError),
        ("_regraft.online.regroup(spec, self, $batch, 2)", TypeError),
        ("_regraft.online.regroup(self, rows=2, $*rest)", TypeError),
        ("_regraft.vllm.before_sync(self, awake=True)", TypeError),
        ("_regraft.shared.entropy(stock, logits, index, $*rest)", TypeError),
    ],
)
def test_a_typo_or_a_wrong_argument_fails(replacement, error):
    with pytest.raises(error):
        verify(replacement)
