"""Keep the device in child processes, also in those that are given a PYTHONPATH of their own."""

import functools
import os
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from .settings import VARIABLE

_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")


def with_startup(environment: Mapping[str, str]) -> dict[str, str]:
    paths = os.fspath(environment.get("PYTHONPATH", ""))
    if _STARTUP not in paths.split(os.pathsep):
        paths = os.pathsep.join(filter(None, [_STARTUP, paths]))
    return {**environment, "PYTHONPATH": paths}


def follow(subprocess: ModuleType) -> None:
    """A child whose environment lacks the device's variable runs without the device."""
    start = subprocess.Popen.__init__

    @functools.wraps(start)
    def start_on_device(self: object, *args: Any, **kwargs: Any) -> None:
        if VARIABLE in (kwargs.get("env") or ()):
            kwargs["env"] = with_startup(kwargs["env"])
        start(self, *args, **kwargs)

    subprocess.Popen.__init__ = start_on_device
