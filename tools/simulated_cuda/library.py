"""The functions of native/library.cpp."""

import ctypes
from ctypes import c_bool, c_char_p, c_int, c_int64, c_void_p
from pathlib import Path
from typing import Any

from .settings import Settings

_ERROR = object()  # the result is an error's message, or null
_SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result, then the arguments
    "start": (_ERROR, c_int, c_int, c_int64),
    "make_kernel": (_ERROR, c_char_p, c_char_p),
    "get_device": (c_int,),
    "set_device": (_ERROR, c_int),
    "synchronize": (_ERROR,),
    "get_stream": (c_int64, c_int),
    "set_stream": (None, c_int, c_int64),
    "get_sync_debug_mode": (c_int,),
    "set_sync_debug_mode": (None, c_int),
    "usage": (c_void_p, c_int),
    "totals": (c_char_p,),
    "fail": (_ERROR, c_char_p, c_char_p),
    "recover": (None,),
    "is_capturing": (c_bool,),
    "begin_capture": (_ERROR, c_int64, c_int, c_void_p),
    "end_capture": (_ERROR, c_void_p),
    "replay": (_ERROR, c_void_p),
    "destroy_graph": (None, c_void_p),
}


class _Native:
    settings: Settings

    def __getattr__(self, name: str) -> Any:
        if name not in (*_SIGNATURES, "settings"):
            raise AttributeError(name)
        raise RuntimeError(
            "This process has no simulated CUDA device. Start it with `python -m tools.simulated_cuda`, "
            "and there import torch and `simulated_cuda`."
        )


native = _Native()


def is_loaded() -> bool:
    return "settings" in vars(native)


def load(path: Path, settings: Settings) -> None:
    library = ctypes.CDLL(str(path))
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, f"simulated_{name}")
        function.restype, function.argtypes = c_char_p if result is _ERROR else result, arguments
        if result is _ERROR:
            function.errcheck = _raise
        setattr(native, name, function)
    native.start(settings.gpus, settings.major, settings.memory)
    native.settings = settings


def recover() -> None:
    """Make the GPUs usable after a fatal error. CUDA cannot do this; it lets the next test run."""
    native.recover()


def _raise(message: Any, *_: object) -> Any:
    if message is not None:
        raise RuntimeError(message.decode())
