"""The releases of a package, as the indexes that an installer would ask list them."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, replace
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from regraft_compat.errors import BadUsage, Unavailable
from regraft_compat.sources.cache import Cache, digest
from regraft_compat.sources.credentials import Consent
from regraft_compat.sources.http import Http, Refused, Reply
from regraft_compat.sources.settings import Location, Settings, of_user, of_working_folder
from regraft_compat.sources.urls import local_path, printable, without_credentials

if TYPE_CHECKING:
    from pypi_simple import DistributionPackage

_PAGE_LIMIT = 64 << 20
_PAGES = "pages-2"
_ABSENT = (403, 404, 410)  # PyTorch's index answers 403 for a package that it lacks
_HASHES = ("sha256", "sha512", "sha384", "sha3_512", "sha3_384", "sha3_256", "blake2b", "blake2s")
_ACCEPT = "application/vnd.pypi.simple.v1+json, application/vnd.pypi.simple.v1+html;q=0.5, text/html;q=0.1"


@dataclass(frozen=True)
class Archive:
    """The one file through which a release is read."""

    version: str
    filename: str
    url: str
    size: int | None
    hash: str  # "sha256=...", or empty
    uploaded: str  # ISO 8601, or empty
    yanked: bool
    requires_python: str


def settings_for(
    url: str | None, project: Settings, hosts: Sequence[str], warn: Callable[[str], None]
) -> tuple[Settings, Consent]:
    """An index that is asked for is the only one. Otherwise the project's come before the user's."""
    try:
        layers, nearby = of_user(), of_working_folder()
    except BadUsage as error:
        if not url:
            raise
        warn(f"{error}; this machine's settings are left out")
        layers, nearby = [Settings()], Settings()
    asked = [Location.of(url, Path.cwd())] if url else []
    consent = Consent(hosts, [*asked, *(location for layer in layers for location in layer.locations)])
    project, nearby = consent.admit(project, warn), consent.admit(nearby, warn)
    settings = reduce(Settings.over, [project, *layers[:-1], nearby, layers[-1]])
    for only in asked:
        if others := [location.url for location in project.locations if location.url != only.url]:
            warn(f"--index-url replaces the index that the project names, {printable(others[0])}")
        same = (location for location in settings.locations if location.url == only.url)
        default = only if only.credentials else next(same, only)
        settings = replace(settings, default=default, preferred=(), extra=(), pinned=(), no_index=False)
    return settings, consent


class Index:
    def __init__(self, http: Http, cache: Cache, warn: Callable[[str], None]) -> None:
        self.settings, self.http = http.settings, http
        self.default = self.settings.default or Location.of(
            cache.remember("pages", "default", _default_url), Path.cwd()
        )
        self.stale: dict[str, str] = {}  # packages whose list may lack releases because an index failed
        self._cache, self._warn = cache, warn

    def archives(self, package: str) -> list[Archive]:
        """One for each version, oldest first."""
        package, settings = canonicalize_name(package), self.settings
        pinned = [location for name, location in settings.pinned if name == package]
        pages = [self._page(package, location) for location in pinned]
        if not pinned:
            pages = [] if settings.no_index else self._first_that_has(package)
            for location in settings.extra:
                if location.flat or not settings.no_index:
                    pages.append(self._extra_page(package, location))
        found: dict[Version, Archive] = {}
        for page in pages:
            for archive in (Archive(*fields) for fields in page["archives"]):
                found.setdefault(Version(archive.version.partition("+")[0]), archive)  # one build will do
        if not found:
            causes = [page["absent"] for page in pages if page.get("absent")]
            hint = "no-index is set, and no find-links location has it"
            raise Unavailable(f"{package} cannot be found: {hint}" if settings.no_index else causes[0])
        return [_as_it_is_now(found[version]) for version in sorted(found)]

    def _first_that_has(self, package: str) -> list[dict]:
        if self.settings.asks_all:
            return [self._page(package, location) for location in (*self.settings.preferred, self.default)]
        for location in self.settings.preferred:
            if (page := self._page(package, location))["archives"]:
                return [page]
            if page.get("status") == 403 and "pytorch" not in location.url:  # as in uv
                raise Unavailable(page["absent"])
        return [self._page(package, self.default)]

    def _extra_page(self, package: str, location: Location) -> dict:
        try:
            return self._page(package, location)
        except Unavailable as error:
            self.stale[package] = str(error)
            self._warn(f"{error}; releases of {package} that only this extra index has are not checked")
            return {"archives": []}

    def _page(self, package: str, location: Location) -> dict:
        if location.withheld:
            raise Unavailable(location.withheld)
        url = location.url if location.flat else f"{location.url}/{package}/"
        key = f"{package} {url}"
        page = self._cache.load(_PAGES, key)
        if page and self.http.offline and not url.startswith("file:"):
            return page
        try:
            fresh = self._fetch(package, url, page)
        except Unavailable as error:
            if page and page["archives"] and not url.startswith("file:"):
                self.stale[package] = str(error)
                self._warn(f"{error}; using the cached list of {package} releases, which may lack new ones")
                return page
            if not (isinstance(error, Refused) and error.status in _ABSENT):
                raise
            fresh = {"archives": [], "absent": str(error), "status": error.status}
        if fresh != page:
            self._cache.store(_PAGES, key, fresh)
        return fresh

    def _fetch(self, package: str, url: str, cached: dict | None) -> dict:
        etag = cached and cached.get("etag")
        reply = self.http.get(
            url, _PAGE_LIMIT, {"Accept": _ACCEPT} | ({"If-None-Match": etag} if etag else {})
        )
        if cached and (reply.status == 304 or cached.get("digest") == digest(reply.body)):
            return cached
        archives = [astuple(archive) for archive in _parse(package, reply)]
        absent = "" if archives else f"{printable(reply.url)} lists no release of {package}"
        if absent and cached and cached["archives"]:  # a sign-in page, more likely than not
            raise Unavailable(absent)
        etag = reply.headers.get("ETag")
        return {"etag": etag, "digest": digest(reply.body), "archives": archives, "absent": absent}


def _as_it_is_now(archive: Archive) -> Archive:
    """Unlike a published one, a local archive may be built again under the same name."""
    if archive.hash or not archive.url.startswith("file:") or not local_path(archive.url).is_file():
        return archive
    return replace(archive, url=f"{archive.url}?{local_path(archive.url).stat().st_mtime_ns}")


def _default_url() -> str:
    from pypi_simple import PYPI_SIMPLE_ENDPOINT  # slow to import, and a warm run needs nothing else of it

    return PYPI_SIMPLE_ENDPOINT


def _parse(package: str, reply: Reply) -> list[Archive]:
    from pypi_simple import ProjectPage, UnsupportedRepoVersionError

    try:
        if "json" in reply.headers.get("Content-Type", ""):
            page = ProjectPage.from_json_data(json.loads(reply.body), reply.url)
        else:
            page = ProjectPage.from_html(package, reply.body, reply.url)
    except (ValueError, UnsupportedRepoVersionError):
        raise Unavailable(f"{printable(reply.url)} is not a valid index page") from None
    best: dict[Version, DistributionPackage] = {}
    for file in sorted(page.packages, key=_preference):
        foreign = file.url.startswith("file:") and not reply.url.startswith("file:")
        ours = canonicalize_name(file.project or "") == package
        if file.package_type in ("wheel", "sdist") and ours and not foreign:
            try:
                best[Version(file.version or "")] = file
            except InvalidVersion:
                continue
    return [_archive(str(version), best[version]) for version in sorted(best)]


def _preference(file: "DistributionPackage") -> tuple:
    """The greatest wins: a wheel for any platform, else for Linux, and of twins the later build."""
    name = file.filename
    traits = (name.endswith(".whl"), name.endswith("-any.whl"), "linux" in name, "x86_64" in name)
    return (not file.is_yanked, *traits, name.count("-"), name)


def _archive(version: str, file: "DistributionPackage") -> Archive:
    digests = {name.lower(): value for name, value in file.digests.items()}
    usable = (name for name in (*_HASHES, *digests) if name in hashlib.algorithms_available)
    hashes = [f"{name}={digests[name]}" for name in usable if name in digests and "shake" not in name]
    uploaded = file.upload_time.isoformat() if file.upload_time else ""
    url, python = without_credentials(file.url), file.requires_python or ""
    return Archive(
        version, file.filename, url, file.size, "".join(hashes[:1]), uploaded, file.is_yanked, python
    )
