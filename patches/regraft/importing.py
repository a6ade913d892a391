"""Patch TRL as it is imported, so that `import regraft` need not import it, or torch."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Iterator

from regraft import patching
from regraft.features.repairs import rules as repairs
from regraft.rewriting.watching import ImportWatcher

_watcher = ImportWatcher()


def repair_on_import() -> None:
    for module in repairs.MODULES:
        _watcher.watch(module, functools.partial(_repairing, module))
    patching.repair_imported_modules()


def patch_on_import() -> None:
    """Not at once, because a script may set variables that torch and the Hub read when imported."""
    if "trl" in sys.modules:
        patching.patch()
    else:
        _watcher.watch("trl", _patching)


@contextlib.contextmanager
def _patching() -> Iterator[None]:
    yield
    patching.patch()


@contextlib.contextmanager
def _repairing(module: str) -> Iterator[None]:
    needed = patching.repairs_for(module)
    rules = (rule for repair in needed for rule in repair.rules_for(patching.installed_versions()))
    with contextlib.ExitStack() as placeholders:
        for rule in rules:
            if rule.obsoletes:
                placeholders.enter_context(_placeholder(rule.obsoletes))
        yield
    if needed:
        patching.apply(needed)


@contextlib.contextmanager
def _placeholder(dotted_name: str) -> Iterator[None]:
    """Let an import of a removed name succeed. Other code must go on seeing that it is gone."""
    home, _, name = dotted_name.rpartition(".")
    names = vars(importlib.import_module(home))
    if name in names:
        yield
        return
    names[name] = None
    try:
        yield
    finally:
        del names[name]
