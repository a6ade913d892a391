"""Rewrite functions by matching their syntax trees. Knows nothing of TRL and never imports torch."""

from regraft.rewriting.declarations import ENTRY, HOOKS, Patch, Rule
from regraft.rewriting.rewrite import RuleMiss, rewrite
from regraft.rewriting.source import FunctionSource

__all__ = ["ENTRY", "HOOKS", "FunctionSource", "Patch", "Rule", "RuleMiss", "rewrite"]
