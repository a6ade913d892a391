"""A release that is not on the index: a folder, an archive file or a git ref."""

import os
import re
import subprocess
import tempfile
import tomllib
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import VERSION_PATTERN

from regraft_compat import disk
from regraft_compat.errors import BadUsage, Unavailable
from regraft_compat.sources import unpacking
from regraft_compat.sources.files import LoadedFiles, read_metadata
from regraft_compat.sources.urls import without_credentials

_GIT_TIMEOUT_S = 900


def load(
    place: str, package: str, module: str, offline: bool, anonymous: bool
) -> tuple[LoadedFiles, str | None]:
    """The files at `place`, and their version if they state one."""
    path, name = Path(place).expanduser().absolute(), without_credentials(place)
    try:
        if place.startswith("git+"):
            contents = _from_git(place, offline, anonymous)
        elif path.is_dir():
            contents = _from_folder(path.resolve(), module)
        elif path.is_file():
            with path.open("rb") as stream:
                contents = unpacking.unpack(stream, path.name)
        else:
            raise BadUsage(f"{name!r} is not a version, a folder, an archive or git+URL@REF")
    except OSError as error:
        raise Unavailable(f"cannot read {name}: {error}") from None
    try:
        paths = unpacking.import_paths(contents, module, name)
    except Unavailable as error:
        raise BadUsage(str(error)) from None
    metadata = unpacking.metadata_path(contents, package)
    stated, requires = read_metadata(contents[metadata]) if metadata else (None, [])
    project = _project_table(contents)
    if canonicalize_name(project.get("name", package)) != package:  # the copy lies in another project
        project, contents = {}, {n: text for n, text in contents.items() if n in paths.values()}
    files = LoadedFiles(
        {p: contents[n] for p, n in paths.items()}, requires or project.get("dependencies", [])
    )
    candidates = [stated, project.get("version"), *_version_mentions(contents, files, module)]
    valid = (c for c in candidates if isinstance(c, str) and re.fullmatch(VERSION_PATTERN, c, re.X | re.I))
    return files, next(valid, None)


def _project_table(contents: Mapping[str, bytes]) -> dict:
    name = unpacking.shallowest(n for n in contents if n.endswith("pyproject.toml") and n.count("/") < 2)
    try:
        return tomllib.loads(contents[name].decode("utf-8-sig")).get("project", {}) if name else {}
    except ValueError:
        return {}


def _version_mentions(contents: Mapping[str, bytes], files: LoadedFiles, module: str) -> Iterator[str]:
    own = (f"{module}/{name}.py" for name in ("__init__", "version", "_version"))
    texts = [files.read(path) for path in own if path in files.paths]
    for text in [*texts, contents.get("setup.cfg", b""), contents.get("setup.py", b"")]:
        for found in re.findall(
            rb"""(?m)^[ \t]*(?:__version__|version|VERSION) *= *["']?(\d[\w.+!-]*)""", text
        ):
            yield found.decode()
    yield from (
        contents.get(n, b"").decode("utf-8-sig", "replace").strip() for n in ("VERSION", "version.txt")
    )


def _from_folder(folder: Path, module: str) -> dict[str, bytes]:
    """`folder` is the package itself, or holds it as a checkout, an unpacked wheel or site-packages does."""
    candidates = [folder / module, folder / "src" / module, folder]
    package = next((path for path in candidates if (path / "__init__.py").is_file()), folder / module)
    root = package.parent if package == folder else folder
    found = {f"{module}/{p.relative_to(package).as_posix()}": p for p in package.rglob("*")}
    if package != folder or folder.name == module:  # what lies beside a renamed copy is not about it
        beside = [*root.glob("*"), *root.glob("*-info/*")]
        described = (p for p in beside if p.suffix != ".py" or p.stem in (module, "setup"))
        found |= {path.relative_to(root).as_posix(): path for path in described}
    listed = {name: path for name, path in found.items() if unpacking.is_listed(name) and path.is_file()}
    return {name: _read(path) if unpacking.is_text(name) else b"" for name, path in listed.items()}


def _read(path: Path) -> bytes:
    try:
        return disk.read_bytes(path, unpacking.SOURCE_FILE_LIMIT >> 20)
    except disk.Refused as error:
        raise Unavailable(f"{path} {error}") from None


def url_and_ref(place: str) -> tuple[str, str]:
    """Of git+URL@REF. An @ before the path belongs to the user name."""
    place = place.removeprefix("git+")
    parts = re.fullmatch(r"(?P<url>(?:\w+://[^/]*|[^/]*@[^/]*:)?[^@]*)(?:@(?P<ref>.+))?", place)
    return (parts["url"], parts["ref"] or "HEAD") if parts else (place, "HEAD")


def _from_git(place: str, offline: bool, anonymous: bool) -> dict[str, bytes]:
    url, ref = url_and_ref(place)
    if Path(url).exists():
        url = str(Path(url).resolve())
    elif offline and not url.startswith("file:"):
        raise Unavailable(f"--offline forbids fetching {without_credentials(url)}")
    with tempfile.TemporaryDirectory(prefix="regraft-") as folder:
        git = partial(_git, folder, _anonymous(folder) if anonymous else os.environ)
        git("init", "--quiet", "--bare", "--template=")
        Path(folder, "info").mkdir()
        Path(folder, "info/attributes").write_text("* -export-ignore -export-subst\n")
        if re.fullmatch(r"[0-9a-f]{7,39}", ref):  # a server cannot be asked for an abbreviated commit
            git("fetch", "--quiet", "--tags", "--", url, "+refs/heads/*:refs/heads/*")
        else:
            git("fetch", "--quiet", "--depth=1", "--", url, ref)
            ref = "FETCH_HEAD"
        git("archive", "--output=tree.tar", ref)
        with Path(folder, "tree.tar").open("rb") as stream:
            return unpacking.unpack(stream, f"{without_credentials(place)}.tar")


def _anonymous(folder: str) -> dict[str, str]:
    """Variables with which git finds no helper, header, key or .netrc of the user's."""
    needed = re.compile(r"(?i)path|systemroot|\w+_proxy|git_exec_path|git_ssl_ca\w+|ssl_cert_\w+")
    kept = {name: value for name, value in os.environ.items() if needed.fullmatch(name)}
    return kept | {"HOME": folder, "GIT_CONFIG_NOSYSTEM": "1", "GIT_ALLOW_PROTOCOL": "file:git:http:https"}


def _git(folder: str, variables: Mapping[str, str], *arguments: str) -> None:
    environment = {**variables, "GIT_TERMINAL_PROMPT": "0", "GIT_DIR": folder}
    try:
        done = subprocess.run(
            ["git", *arguments], cwd=folder, env=environment, capture_output=True, timeout=_GIT_TIMEOUT_S
        )
    except FileNotFoundError:
        raise Unavailable("a git ref needs git, which is not installed") from None
    except subprocess.TimeoutExpired:
        raise Unavailable(f"git {arguments[0]} timed out after {_GIT_TIMEOUT_S} s") from None
    if done.returncode:
        cause = without_credentials(done.stderr.decode(errors="replace").strip())
        raise Unavailable(f"git {arguments[0]} failed: {cause}")
