"""A scratch environment, made by uv, that holds a project's requirements with one release of a package."""

import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tomlkit
from packaging.utils import canonicalize_name

from regraft.core.caps import within
from regraft_compat.errors import BadUsage, Unavailable
from regraft_compat.project.declarations import Line, Selection
from regraft_compat.project.files import read_toml
from regraft_compat.sources.catalog import Package
from regraft_compat.sources.credentials import netrc_entries
from regraft_compat.sources.index import Index
from regraft_compat.sources.settings import Location
from regraft_compat.sources.urls import without_credentials
from regraft_compat.versions import alternatives

_TAIL_BYTES, _TAIL_LINES = 1 << 14, 20
_REPLACED = {"UV_INDEX", "UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_EXTRA_INDEX_URL", "UV_FIND_LINKS"}
_REPLACED |= {"UV_CONFIG_FILE", "UV_NO_CONFIG", "SSL_CLIENT_CERT"}
_KEYS = {"constrains": "constraint-dependencies", "overrides": "override-dependencies"}
# A command proves nothing unless it imports the release, so each of the environment's processes runs this.
_IMPORT_LOGGER = """
import os, sys
from importlib.machinery import PathFinder

class ImportLogger:
    def find_spec(self, name, path=None, target=None):
        if name == {module!r}:
            from importlib.metadata import version

            spec = PathFinder.find_spec(name)
            origin = spec and (spec.origin or next(iter(spec.submodule_search_locations)))
            is_ours = origin and origin.startswith(os.path.dirname(__file__))
            with open({mark!r}, "a", encoding="utf-8") as mark:
                print(version({name!r}) if is_ours else origin or "elsewhere", file=mark)

sys.meta_path.insert(0, ImportLogger())
"""


class Unsolvable(Exception):
    """No set of releases meets the requirements."""


@dataclass(frozen=True)
class Finished:
    status: int | None  # None if it ran out of time
    output: str  # its last lines
    imported: set[str]  # each version of the package, or the path of a copy from outside


class Environment:
    def __init__(self, folder: Path, root: Path, package: Package, index: Index) -> None:
        self._folder, self._root, self._package, self._index = folder, root, package, index
        self._prefix, self._mark = folder / "environment", folder / "imported"
        self._program = _find_uv()
        self._variables = {name: value for name, value in os.environ.items() if name not in _REPLACED}
        self._indexes = self._describe_indexes()

    def create(self, python: str | None, supported: str) -> None:
        """By default with this Python, or with another if the project does not support this one."""
        suits = within(".".join(map(str, sys.version_info[:3])), supported)
        self._uv(
            "venv",
            "--python",
            python or (sys.executable if suits else alternatives(supported)[-1]),
            self._prefix,
        )
        site = next(self._prefix.glob("[Ll]ib/**/site-packages"))
        logger = _IMPORT_LOGGER.format(
            name=self._package.name, module=self._package.module, mark=str(self._mark)
        )
        (site / "_regraft_imports.py").write_text(logger, "utf-8")
        (site / "_regraft_imports.pth").write_text("import _regraft_imports\n")

    def install(
        self, version: str, selections: Sequence[Selection], more: Sequence[str], day: str
    ) -> dict[str, str]:
        """As if into an empty environment. With `day`, nothing newer. The result is all that is installed."""
        name = self._package.name
        lines = list(dict.fromkeys(line for selection in selections for line in selection.lines))
        extras = sorted({extra for line in lines if line.name == name for extra in line.extras})
        expand = self._index.http.consent.expand  # uv would fill in any variable, for any host
        others = [replace(line, url=expand(line.url)) for line in lines if line.name != name]
        needs = [
            f"{name}[{','.join(extras)}]=={version}",
            *(_text(line) for line in others if line.role == "requires"),
        ]
        bounds = {key: [_text(line) for line in others if line.role == role] for role, key in _KEYS.items()}
        project = {"name": "regraft-run", "version": "0", "dependencies": needs}
        document = {"project": project, "tool": {"uv": self._indexes | bounds}}
        (self._folder / "pyproject.toml").write_text(tomlkit.dumps(document), "utf-8")
        unnamed = [self._located(expand(entry)) for selection in selections for entry in selection.unnamed]
        wanted = [*dict.fromkeys(filter(None, unnamed)), *filter(None, map(self._located, more))]
        here = ["--python", str(self._prefix)]
        dated = ["--exclude-newer", f"{day}T23:59:59Z"] if day else []
        self._uv(
            "pip", "install", *here, "--exact", "--upgrade", *dated, "-r", "pyproject.toml", "--", *wanted
        )
        if _is_package(self._root):  # without its dependencies, which hold the cap
            self._uv("pip", "install", *here, "--no-deps", "--editable", self._root)
        listed = json.loads(self._uv("pip", "list", *here, "--format", "json"))
        return {canonicalize_name(each["name"]): each["version"] for each in listed}

    def run(self, command: str, seconds: float) -> Finished:
        """In a shell, in the project's folder."""
        programs = sysconfig.get_path("scripts", "venv", {"base": str(self._prefix)})
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONHOME"}
        variables |= {
            "PATH": os.pathsep.join([programs, *os.get_exec_path()]),
            "VIRTUAL_ENV": str(self._prefix),
        }
        variables |= {"UV_PROJECT_ENVIRONMENT": str(self._prefix), "UV_NO_SYNC": "1"}  # for `uv run`
        variables["UV_PYTHON"] = str(self._prefix)  # nox sets it, and `uv pip` would install there
        self._mark.write_bytes(b"")
        with tempfile.TemporaryFile(dir=self._folder) as log:
            process = subprocess.Popen(
                command,
                shell=True,
                cwd=self._root,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            try:
                status = process.wait(seconds)
            except subprocess.TimeoutExpired:
                status = None
            finally:
                _end(process)
            log.seek(max(0, log.seek(0, os.SEEK_END) - _TAIL_BYTES))
            output = "\n".join(log.read().decode(errors="replace").splitlines()[-_TAIL_LINES:])
        return Finished(status, output, set(self._mark.read_text("utf-8").splitlines()))

    def _located(self, entry: str) -> str | None:
        """uv runs elsewhere, so that the project's own bounds do not reach it. None for the project."""
        path, bracket, extras = entry.partition("[")
        if not (path.startswith(".") or (self._root / path).is_file()):
            return entry
        place = (self._root / path).resolve()
        return None if place == self._root else f"{place}{bracket}{extras}"

    def _describe_indexes(self) -> dict[str, Any]:
        """As `[tool.uv]`. Credentials go to uv in variables, so that no file has them."""
        settings, consent = self._index.settings, self._index.http.consent
        entries: list[dict[str, Any]] = []

        def add(location: Location, **more: bool) -> str:
            name = f"regraft{len(entries)}"
            entries.append(
                {"name": name, "url": location.url, "format": "flat" if location.flat else "simple", **more}
            )
            if login := consent.login(location.url, settings):
                names = (f"UV_INDEX_{name.upper()}_{part}" for part in ("USERNAME", "PASSWORD"))
                self._variables.update(zip(names, login, strict=True))
            return name

        for location in settings.locations:
            if location.withheld:
                raise BadUsage(location.withheld)
            consent.expand(location.url)  # uv would fill in any variable, for any host
        sources = {name: {"index": add(where, explicit=True)} for name, where in reversed(settings.pinned)}
        extra = [location for location in settings.extra if not location.flat]
        *first, last = dict.fromkeys([*settings.preferred, self._index.default, *extra])
        for location in first:
            add(location)
        add(last, default=True)
        if files := [path for path in settings.certificates if os.path.isfile(path)]:
            bundle = self._folder / "certificates.pem"
            bundle.write_bytes(b"\n".join(Path(path).read_bytes() for path in files))
            self._variables["SSL_CERT_FILE"] = str(bundle)
        if "default" in netrc_entries():  # uv would give it to any host
            self._variables["NETRC"] = os.devnull
        if settings.client_certificate and consent.identifies("", settings):
            self._variables["SSL_CLIENT_CERT"] = os.path.abspath(settings.client_certificate)
        if settings.proxy:
            self._variables |= {"HTTP_PROXY": settings.proxy, "HTTPS_PROXY": settings.proxy, "NO_PROXY": ""}
        return {
            "index": entries,
            "sources": sources,
            "index-strategy": "unsafe-best-match"
            if settings.asks_all or (extra and not settings.preferred)
            else "first-index",  # pip's, uv's
            "find-links": [location.url for location in settings.extra if location.flat],
            "no-index": settings.no_index,
            "allow-insecure-host": list(settings.trusted_hosts),
            "offline": self._index.http.offline,
        }

    def _uv(self, *arguments: str | Path) -> str:
        command = [self._program, "--color", "never", *map(str, arguments)]
        done = subprocess.run(
            command,
            cwd=self._folder,
            env=self._variables,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
        if done.returncode:
            cause = without_credentials("\n".join(done.stderr.strip().splitlines()[-_TAIL_LINES:]))
            if "No solution found" in done.stderr and not self._index.http.offline:
                raise Unsolvable(cause)
            raise Unavailable(f"uv could not make the environment:\n{cause}")
        return done.stdout


def _find_uv() -> str:
    program = shutil.which("uv", path=sysconfig.get_path("scripts")) or shutil.which("uv")
    if not program:
        raise BadUsage("--run makes its environments with uv, which is not installed: pip install uv")
    return program


def _text(line: Line) -> str:
    """A requirement cannot say "or", so the newest of several ranges stands."""
    source = f" @ {line.url} " if line.url else alternatives(line.specifier)[-1]
    return f"{line.name}[{','.join(line.extras)}]{source}" + f"; {line.marker}" * bool(line.marker)


def _is_package(root: Path) -> bool:
    document = read_toml(root / "pyproject.toml") if (root / "pyproject.toml").is_file() else {}
    tools = document.get("tool", {})
    if False in (tools.get("uv", {}).get("package"), tools.get("poetry", {}).get("package-mode")):
        return False
    return "build-system" in document or (root / "setup.py").is_file()


def _end(process: subprocess.Popen) -> None:
    """With all that it started, which would otherwise keep a GPU from the next run."""
    try:
        os.killpg(process.pid, signal.SIGKILL)
    except (AttributeError, OSError):  # there are no groups on Windows, or none of it is left
        process.kill()
    process.wait()
