"""Upstream code that savings rely on, and whether a trained release had it. For run time and the harness."""

from regraft.upstream.bodies.closure import HOOKS
from regraft.upstream.bodies.installed import assigned, called_methods, untrained

__all__ = ["HOOKS", "assigned", "called_methods", "untrained"]
