"""Act when a module is imported, without importing it."""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Surround = Callable[[], AbstractContextManager[object]]


class ImportWatcher:
    """A finder for `sys.meta_path` that runs chosen modules' code inside a context manager."""

    def __init__(self) -> None:
        self._watched: dict[str, Surround] = {}

    def watch(self, module: str, surround: Surround) -> None:
        self._watched[module] = surround
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._watched:
            return None
        # Only the later finders: an earlier one that delegates as this does would call back here.
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec and spec.loader:
            spec.loader = _SurroundingLoader(spec, self._watched[name])  # type: ignore[assignment]
        return spec


class _SurroundingLoader:
    def __init__(self, spec: ModuleSpec, surround: Surround) -> None:
        self._spec, self._surround = spec, surround
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        with self._surround():
            self._loader.exec_module(module)
