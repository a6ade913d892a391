"""The launcher puts this folder on PYTHONPATH, so every Python that its command starts runs this first."""

import importlib.util
import os
import sys

_FOLDER = os.path.dirname(os.path.abspath(__file__))


def _watch_imports() -> None:
    """The package is loaded by its path, because the program may have a `tools` package of its own."""
    start = os.path.join(os.path.dirname(_FOLDER), "__init__.py")
    spec = importlib.util.spec_from_file_location("simulated_cuda", start)
    assert spec and spec.loader
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    importlib.import_module("simulated_cuda.imports").watch()


def _run_next_sitecustomize() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _FOLDER]
    this = sys.modules.pop("sitecustomize")
    if importlib.util.find_spec("sitecustomize"):
        importlib.import_module("sitecustomize")
    sys.modules.setdefault("sitecustomize", this)


if __name__ == "sitecustomize":
    if "SIMULATED_CUDA" in os.environ:
        _watch_imports()
    _run_next_sitecustomize()
