"""Run uv with pip's settings, which it would not read by itself."""

import os
import subprocess
from pathlib import Path

PYTHON = "3.11"  # the locks are resolved for it; uv fetches it where it is missing


class UvFailed(Exception):
    pass


def _program() -> str:
    try:
        from uv import find_uv_bin
    except ImportError:  # in a release's environment, whose PATH has the nox session's programs too
        return "uv"
    return find_uv_bin()


def uv(*arguments: str | Path, stdin: str = "") -> str:
    from_pip = {
        "UV_FIND_LINKS": ",".join(os.environ.get("PIP_FIND_LINKS", "").split()),
        "UV_DEFAULT_INDEX": os.environ.get("PIP_INDEX_URL", ""),
    }
    variables = {name: value for name, value in from_pip.items() if value} | os.environ
    command = [_program(), *map(str, arguments)]
    done = subprocess.run(command, input=stdin, env=variables, capture_output=True, text=True)
    if done.returncode:
        raise UvFailed(f"uv {' '.join(command[1:3])} failed:\n{done.stderr}")
    return done.stdout
