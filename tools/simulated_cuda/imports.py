"""Set the device up as torch and Triton are imported. A Python that imports neither pays nothing."""

import importlib
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

from . import children, library
from .settings import Settings

Execute = Callable[[ModuleType], None]


def _own(name: str) -> ModuleType:
    return importlib.import_module(f"{__package__}.{name}")


def _torch(module: ModuleType, execute: Execute) -> None:
    settings = Settings.of_this_process()
    if settings.gpus:
        # torch asks once whether it has CUDA, and so the library has to be there first.
        library.load(_own("build").library_for(Path(module.__path__[0]), settings.cache), settings)
    execute(module)
    if settings.gpus:
        _own("operators").register()
        _own("bindings.storages").install()
        _own("compiling").install()


def _torch_cuda(module: ModuleType, execute: Execute) -> None:
    if library.is_loaded():
        _own("bindings").install(module)
    execute(module)


def _triton_interpreter(module: ModuleType, execute: Execute) -> None:
    execute(module)
    _own("triton_launch").install(module)


def _subprocess(module: ModuleType, execute: Execute) -> None:
    execute(module)
    children.follow(module)


def _bitsandbytes_cuda(module: ModuleType, execute: Execute) -> None:
    """Left empty, because it calls a CUDA library. bitsandbytes then takes its kernels in plain torch."""


_HOOKS = {
    "torch": _torch,
    "torch.cuda": _torch_cuda,
    "triton.runtime.interpreter": _triton_interpreter,
    "subprocess": _subprocess,
    "bitsandbytes.backends.cuda.ops": _bitsandbytes_cuda,
}


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _HOOKS:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: _HOOKS[name](module, execute)  # type: ignore[method-assign]
        return spec


def watch() -> None:
    sys.meta_path.insert(0, _Finder())
    if "subprocess" in sys.modules:
        children.follow(sys.modules["subprocess"])
