"""The source of the upstream methods that optimizations rely on, and whether a validated release had it."""

from regraft.upstream.sources.closure import HOOKS
from regraft.upstream.sources.installed import assigned, called_methods, unvalidated

__all__ = ["HOOKS", "assigned", "called_methods", "unvalidated"]
