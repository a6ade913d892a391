import textwrap

from regraft.rewriting import FunctionSource, Rule, rewrite


def source(text, qualname="f"):
    return FunctionSource.from_module(textwrap.dedent(text).lstrip("\n"), "shop.py", qualname)


def rule(anchor, replacement, **fields):
    defaults = {"name": "discount", "target": "shop.f", "version_range": ">=1", "why": "A test."}
    return Rule(anchor=anchor, replacement=replacement, **defaults | fields)


def rewritten(text, anchor, replacement, **fields):
    return rewrite(source(text), [rule(anchor, replacement, **fields)], "shop 1.0").text


def define(text, **names):
    exec(text, names)
    return names["f"]
