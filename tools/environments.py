"""One virtual environment for each lock. uv links their files; their bytecode is shared here."""

import contextlib
import hashlib
import importlib.util
import os
import subprocess
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path

import click

from tools import ROOT
from tools.locks import lock_file, locked_releases
from tools.uv import PYTHON, UvFailed, uv

HOME = ROOT / ".nox" / "releases"
_BYTECODE = HOME / "bytecode"
_TESTING = ("pytest==9.2.0", "hypothesis==6.177.3", "jmespath==1.0.1")
_STUBS = ("types-requests", "types-PyYAML")
TOOLS = {
    "smoke": _TESTING,
    "tests": (*_TESTING, "triton==3.7.1; sys_platform == 'linux'", "bitsandbytes==0.50.2"),
    "lint": ("ruff==0.17.8", "mypy==2.5.0", "import-linter==2.18", "pytest==9.2.0", *_STUBS),
}


class Environment:
    def __init__(self, name: str, lock: str, purpose: str) -> None:
        self.folder = HOME / name
        self.programs = self.folder / ("Scripts" if os.name == "nt" else "bin")
        self.variables = os.environ | {"PATH": f"{self.programs}{os.pathsep}{os.environ['PATH']}"}
        # Without bytecode, each of the many processes would take half a minute to import TRL.
        self.variables.pop("PYTHONDONTWRITEBYTECODE", None)
        self._requirements = "\n".join([lock, *TOOLS[purpose]])

    def install(self) -> None:
        """Create or update the environment, unless it was made from the same inputs."""
        stamp = self.folder / "made-from.txt"
        project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
        inputs = f"{self._requirements}\n{ROOT} {project['dependencies']} {project['scripts']}"
        if stamp.is_file() and stamp.read_text() == inputs:
            return
        if not stamp.is_file():
            uv("venv", "--clear", "--python", PYTHON, self.folder)
        uv("pip", "install", "--exact", "-p", self.folder, "-r", "-", "-e", ROOT, stdin=self._requirements)
        stamp.write_text(inputs)

    @contextlib.contextmanager
    def shared_bytecode(self) -> Iterator[None]:
        """Compiling torch and the other libraries again would take longer than the training does."""
        _BYTECODE.mkdir(parents=True, exist_ok=True)
        files, stored = dict(self._bytecode_files()), set(os.listdir(_BYTECODE))
        for key in files.keys() & stored:
            _link(_BYTECODE / key, files[key])
        yield
        for key in files.keys() - stored:
            if files[key].is_file():
                _link(files[key], _BYTECODE / key)

    def _bytecode_files(self) -> Iterator[tuple[str, Path]]:
        """Linked sources have the same time and size, which is all that Python checks bytecode by."""
        for folder, _, names in os.walk(self.folder / "lib"):
            for source in (os.path.join(folder, name) for name in names if name.endswith(".py")):
                status = os.stat(source)
                identity = f"{source.removeprefix(str(self.folder))} {status.st_mtime_ns} {status.st_size}"
                yield (
                    hashlib.sha256(identity.encode()).hexdigest(),
                    Path(importlib.util.cache_from_source(source)),
                )


def _link(existing: Path, new: Path) -> None:
    with contextlib.suppress(OSError):  # already there, or no hard links here: Python compiles it then
        new.parent.mkdir(exist_ok=True)
        os.link(existing, new)


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("purpose", type=click.Choice(list(TOOLS)))
@click.argument("program")
@click.argument("arguments", nargs=-1)
def main(purpose: str, program: str, arguments: tuple[str, ...]) -> None:
    """Run PROGRAM beside the newest locked release of TRL and the tools for PURPOSE."""
    environment = Environment(purpose, lock_file(locked_releases()[-1]).read_text(), purpose)
    try:
        environment.install()
    except UvFailed as error:
        raise click.ClickException(str(error)) from error
    with environment.shared_bytecode():
        status = subprocess.call([environment.programs / program, *arguments], env=environment.variables)
    sys.exit(status)


if __name__ == "__main__":
    main()
