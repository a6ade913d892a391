"""Where pip and uv would look for a package, and whom they would trust."""

import configparser
import os
import re
import sys
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from datetime import UTC, datetime
from functools import reduce
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import platformdirs
from packaging.utils import canonicalize_name

from regraft_compat import disk
from regraft_compat.errors import BadUsage
from regraft_compat.sources.urls import printable, without_credentials

VARIABLE = re.compile(r"\$\{([A-Z0-9_]+)\}")  # in a requirements file
_NOT_READ = re.compile(  # by their names in pip's and uv's files
    "constraint|override|exclude|pre|prerelease(-package)?|all-releases|only-final|resolution|keyring-provider|"
    "(only|no)-(binary|build)(-package)?|python-(version|platform)|platform|ignore-requires-python|offline|"
    "(required-)?environments|dependency-metadata|exclude-dependencies|torch-backend|no-sources|(https?|no)-proxy"
)
_TRUE = ("1", "true", "yes", "on")


@dataclass(frozen=True)
class Location:
    """An index, or with `flat` a folder or a page of archives."""

    url: str  # without credentials
    flat: bool = False
    credentials: tuple[str, str] | None = field(default=None, repr=False)
    login: str = ""  # how the variables start that may hold its credentials
    template: tuple[str, Path] | None = field(default=None, repr=False)  # as written, if it has variables
    withheld: str = ""  # why it is not asked

    @classmethod
    def of(cls, text: str, folder: Path, flat: bool = False, login: str = "") -> "Location":
        """A path is relative to `folder`. No variable is read here: see `credentials.Consent`."""
        text = text.strip()
        if "://" not in text and not text.startswith("file:") and (flat or os.path.isdir(folder / text)):
            text = (folder / os.path.expanduser(text)).resolve().as_uri()
        try:
            parts = urlsplit(text)
            valid = parts.scheme == "file" or (parts.scheme in ("http", "https") and parts.port != 0)
        except ValueError:
            valid = False
        if not valid:  # not quoted: in a malformed URL a password could be anywhere
            raise BadUsage("the index URL is not a valid http, https or file URL")
        given = (unquote(parts.username or ""), unquote(parts.password or ""))
        url, login = without_credentials(text), re.sub(r"\W", "_", login.upper())
        return cls(url if flat else url.rstrip("/"), flat, given if any(given) else None, login)

    @classmethod
    def in_requirements(cls, text: str, folder: Path, flat: bool = False) -> "Location":
        if VARIABLE.search(text):
            return cls(printable(text), flat, template=(text, folder))
        return cls.of(text, folder, flat)

    def logged_in(self) -> "Location":
        name, password = (os.environ.get(f"{self.login}_{part}", "") for part in ("USERNAME", "PASSWORD"))
        is_given = self.login and (name or password) and not self.credentials
        return replace(self, credentials=(name, password)) if is_given else self


@dataclass(frozen=True)
class Settings:
    default: Location | None = None  # None stands for pypi-simple's
    preferred: tuple[Location, ...] = ()  # as in uv: the first that has a package is its only source
    extra: tuple[Location, ...] = ()  # as in pip: their releases are added
    pinned: tuple[tuple[str, Location], ...] = ()  # by package
    no_index: bool = False
    trusted_hosts: tuple[str, ...] = ()
    certificates: tuple[str, ...] = ()
    client_certificate: str = ""
    proxy: str = ""
    asks_all: bool = False  # uv's index-strategy: a preferred index does not hide the others
    cutoffs: tuple[tuple[str, datetime], ...] = ()  # by package, or "" for all: nothing later is installed
    unread: tuple[str, ...] = ()  # settings that may change what is installed, and are not obeyed

    def over(self, weaker: "Settings") -> "Settings":
        """Lists are joined. Of two single values, this one's stands."""
        merged: dict[str, Any] = {}
        for name in (each.name for each in fields(self)):
            ours, theirs = getattr(self, name), getattr(weaker, name)
            merged[name] = tuple(dict.fromkeys(ours + theirs)) if isinstance(ours, tuple) else ours or theirs
        return Settings(**merged)

    def with_locations(self, change: Callable[[Location], Location | None]) -> "Settings":
        return replace(
            self,
            default=self.default and change(self.default),
            preferred=tuple(filter(None, map(change, self.preferred))),
            extra=tuple(filter(None, map(change, self.extra))),
            pinned=tuple((name, new) for name, old in self.pinned if (new := change(old))),
        )

    def is_too_new(self, package: str, uploaded: str) -> bool:
        cutoffs = [moment for wanted in (package, "") for name, moment in self.cutoffs if name == wanted]
        return bool(cutoffs and uploaded) and datetime.fromisoformat(uploaded).astimezone() > cutoffs[0]

    @property
    def unchecked(self) -> list[str]:
        return [f"installer settings that are not read ({', '.join(self.unread)})"] * bool(self.unread)

    @property
    def locations(self) -> list[Location]:
        pinned = (location for _, location in self.pinned)
        return [*pinned, *self.preferred, *filter(None, [self.default]), *self.extra]


def _choosing(options: Mapping[str, Any], source: str) -> Settings:
    """The settings that choose among releases. `source` is a file, or how their variables start."""
    unread = [name for name in options if _NOT_READ.fullmatch(name) and options[name] is not False]
    dates = {"": options.get("exclude-newer") or options.get("uploaded-prior-to") or False}
    by_package = options.get("exclude-newer-package", {})
    if isinstance(by_package, str):
        by_package = dict(each.partition("=")[::2] for each in by_package.split())
    cutoffs = []
    for package, date in {**by_package, **dates}.items():
        try:
            moment = datetime.fromisoformat(re.sub(r"^[\d-]{10}$", r"\g<0>T23:59:59", str(date)))
        except ValueError:  # a duration, as in "1 week", only delays a release
            moment = datetime.max.replace(tzinfo=UTC)
        if package or date:
            cutoffs.append((canonicalize_name(package), moment if moment.tzinfo else moment.astimezone()))
    return Settings(
        asks_all=str(options.get("index-strategy")).startswith("unsafe-"),
        cutoffs=tuple(cutoffs),
        unread=tuple(_named(name, source) for name in unread),
    )


def _named(setting: str, source: str) -> str:
    return source + setting.upper().replace("-", "_") if source.endswith("_") else f"{setting} in {source}"


def _variables(prefix: str) -> dict[str, str]:
    named = (item for item in os.environ.items() if item[0].startswith(prefix) and item[1])
    return {name.removeprefix(prefix).lower().replace("_", "-"): value for name, value in named}


def from_pip(options: Mapping[str, str], folder: Path, source: str) -> Settings:
    """`options` has pip's long names, and lists as pip.conf writes them."""
    extra = [Location.of(url, folder) for url in options.get("extra-index-url", "").split()]
    extra += [Location.of(url, folder, flat=True) for url in options.get("find-links", "").split()]
    return Settings(
        default=Location.of(options["index-url"], folder) if options.get("index-url") else None,
        extra=tuple(extra),
        no_index=options.get("no-index", "").lower() in _TRUE,
        trusted_hosts=tuple(options.get("trusted-host", "").split()),
        certificates=(os.path.expanduser(options["cert"]),) if options.get("cert") else (),
        client_certificate=os.path.expanduser(options.get("client-cert", "")),
        proxy=options.get("proxy", ""),
    ).over(_choosing(options, source))


def uv_index(entry: Mapping[str, Any], folder: Path) -> Location:
    login = f"UV_INDEX_{entry['name']}" if entry.get("name") else ""
    return Location.of(entry["url"], folder, entry.get("format") == "flat", login)


def from_uv(table: Mapping[str, Any], file: Path) -> Settings:
    """`table` is a uv.toml, or `[tool.uv]`."""
    folder = file.parent
    try:
        options = {**table, **table.get("pip", {})}
        indexes = [entry for entry in options.get("index", []) if not entry.get("explicit")]
        defaults = [uv_index(entry, folder) for entry in indexes if entry.get("default")]
        defaults += [Location.of(url, folder) for url in [options.get("index-url")] if url]
        preferred = [uv_index(entry, folder) for entry in indexes if not entry.get("default")]
        return Settings(
            default=next(iter(defaults), None),
            preferred=(*preferred, *(Location.of(url, folder) for url in options.get("extra-index-url", []))),
            extra=tuple(Location.of(url, folder, flat=True) for url in options.get("find-links", [])),
            no_index=options.get("no-index") is True,
            trusted_hosts=tuple(map(str, options.get("allow-insecure-host", []))),
        ).over(_choosing(options, str(file)))
    except (AttributeError, KeyError, TypeError, BadUsage):
        raise BadUsage(f"{file}: uv's index settings are not valid; each index needs a valid url") from None


def of_user() -> list[Settings]:
    """The strongest first: variables come before files, and pip's before uv's. The last is uv's files."""
    variables = _variables("PIP_")
    unchanged = {name: value for name, value in _pip_files().items() if name not in variables}
    try:
        layers = [from_pip(variables, Path.cwd(), "PIP_"), _uv_variables()]
        layers.append(from_pip(unchanged, Path.cwd(), "pip's configuration"))
    except BadUsage as error:
        raise BadUsage(f"{error}: it is in a PIP_ or UV_ variable, or in pip's configuration") from None
    layers.append(reduce(Settings.over, _uv_files(), Settings()))
    return [layer.with_locations(Location.logged_in) for layer in layers]


def of_working_folder() -> Settings:
    """uv's settings here or in a folder above. They may be a checkout's."""
    if os.environ.get("UV_CONFIG_FILE") or os.environ.get("UV_NO_CONFIG", "").lower() in _TRUE:
        return Settings()
    folders = [Path.cwd(), *Path.cwd().parents]
    nearby = (_uv_file(folder / name) for folder in folders for name in ("uv.toml", "pyproject.toml"))
    return next(filter(None, nearby), [Settings()])[0]


def _user_folder() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")


def _pip_files() -> dict[str, str]:
    chosen, name = os.environ.get("PIP_CONFIG_FILE", ""), "pip.ini" if os.name == "nt" else "pip.conf"
    if chosen == os.devnull:
        return {}
    folders = [*platformdirs.site_config_dir("pip", False, multipath=True).split(os.pathsep), "/etc"]
    if not os.path.exists(chosen):
        folders += [str(Path.home() / ".pip"), str(_user_folder() / "pip")]
        folders += [platformdirs.user_config_dir("pip", False, roaming=True)]
    sections: dict[str, dict[str, str]] = {"global": {}, "install": {}}
    for path in [
        *(Path(folder, name) for folder in (*folders, sys.prefix)),
        Path(chosen),
    ]:  # the last one wins
        parser = configparser.RawConfigParser(strict=False)
        try:
            parser.read(path, "utf-8-sig")
        except (configparser.Error, UnicodeError):  # its message quotes a line, which may hold a password
            raise BadUsage(f"{path} is not a valid pip configuration file") from None
        for section in sections.keys() & parser.sections():
            sections[section] |= {key.replace("_", "-"): value for key, value in parser.items(section)}
    return sections["global"] | sections["install"]


def _uv_variables() -> Settings:
    def listed(*names: str) -> list[str]:
        return [word for name in names for word in os.environ.get(name, "").split()]

    def index(text: str) -> Location:
        named = re.fullmatch(r"([\w.-]+)=(.*)", text)
        return uv_index({"name": named[1], "url": named[2]} if named else {"url": text}, Path.cwd())

    links = filter(None, os.environ.get("UV_FIND_LINKS", "").split(","))
    bundles = ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
    paths = (path for name in bundles for path in os.environ.get(name, "").split(os.pathsep))
    return Settings(
        default=next(map(index, listed("UV_DEFAULT_INDEX", "UV_INDEX_URL")), None),
        preferred=tuple(map(index, listed("UV_INDEX", "UV_EXTRA_INDEX_URL"))),
        extra=tuple(Location.of(url, Path.cwd(), flat=True) for url in links),
        trusted_hosts=tuple(listed("UV_INSECURE_HOST")),
        certificates=tuple(filter(os.path.exists, paths)),
        client_certificate=os.environ.get("SSL_CLIENT_CERT", ""),
    ).over(_choosing(_variables("UV_"), "UV_"))


def _uv_files() -> list[Settings]:
    if chosen := os.environ.get("UV_CONFIG_FILE"):
        return _uv_file(Path(chosen))
    if os.environ.get("UV_NO_CONFIG", "").lower() in _TRUE:
        return []
    return _uv_file(_user_folder() / "uv/uv.toml") + _uv_file(Path("/etc/uv/uv.toml"))


def _uv_file(path: Path) -> list[Settings]:
    try:
        table = tomllib.loads(disk.read_bytes(path, 4).decode("utf-8-sig"))
        return [from_uv(table["tool"]["uv"] if path.name == "pyproject.toml" else table, path)]
    except (disk.Refused, ValueError, KeyError, TypeError, RecursionError):
        return []
