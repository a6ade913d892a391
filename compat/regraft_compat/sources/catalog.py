"""Every release that a question may touch, and which of them go together."""

import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from regraft.core.caps import within
from regraft_compat.errors import BadUsage, Unavailable, nearest_hint
from regraft_compat.parallel import in_parallel
from regraft_compat.sources import local
from regraft_compat.sources.cache import Cache, digest
from regraft_compat.sources.files import Files, Release
from regraft_compat.sources.http import Http
from regraft_compat.sources.index import Archive, Index, settings_for
from regraft_compat.sources.remote import RemoteFiles
from regraft_compat.sources.settings import Settings
from regraft_compat.versions import alternatives, floor

_OPEN_RELEASES = 16


@dataclass(frozen=True)
class Package:
    name: str
    module: str
    since: str = "0"  # the oldest release that is tracked
    supported: str = ""  # the project's own requirement; `||` stands between several ranges
    caveats: tuple[str, ...] = field(default=(), repr=False)  # what `supported` leaves out


@dataclass(frozen=True)
class Access:
    """How to reach the index and the cache."""

    index_url: str | None = field(default=None, repr=False)
    cache_dir: Path | None = None
    offline: bool = False
    timeout: float = 15
    credential_hosts: tuple[str, ...] = ()  # that the user opts in to
    project: Settings = field(default_factory=Settings, repr=False)  # the indexes that the project names


class Catalog:
    def __init__(self, packages: Mapping[str, Package], access: Access) -> None:
        self.packages, self.access = dict(packages), access
        self.by_module = {package.module: package for package in packages.values()}
        self.warnings: dict[str, None] = {}  # an ordered set
        self.cache = Cache(access.cache_dir, self.warn)
        settings, consent = settings_for(access.index_url, access.project, access.credential_hosts, self.warn)
        self.index = Index(Http(settings, consent, access.offline, access.timeout), self.cache, self.warn)
        self.left_out = self.index.settings.unchecked  # settings, and releases that cannot be installed
        self._listed: dict[str, list[Release] | Unavailable] = {}
        self._stable: dict[Package, list[Release]] = {}
        self._fingerprints: dict[str, str] = {}
        self._refused: dict[Archive, str] = {}
        self._locks: dict[object, threading.Lock] = defaultdict(threading.Lock)
        self._open_cached = lru_cache(_OPEN_RELEASES)(RemoteFiles)

    def warn(self, message: str) -> None:
        self.warnings[message] = None

    def restrict(self, package: Package) -> None:
        self.packages[package.name] = package
        self._fingerprints.pop(package.name, None)

    @contextmanager
    def supposing(self, name: str, specifier: str) -> Iterator[None]:
        """For this long, the project is taken to require this version range."""
        declared = self.packages[name]
        self.restrict(replace(declared, supported=specifier))
        try:
            yield
        finally:
            self.restrict(declared)

    def prefetch(self, names: Iterable[str]) -> None:
        list(in_parallel(self._list, list(names)))

    def listed(self, name: str) -> list[Release]:
        """Oldest first, with pre-releases and yanked ones."""
        listed = self._list(name)
        if isinstance(listed, Unavailable):
            raise Unavailable(str(listed))
        return listed

    def stable(self, name: str) -> list[Release]:
        """What an installer would consider: a yanked release or a pre-release only if the project asks."""
        package, listed = self.packages[name], self.listed(name)
        if package not in self._stable:
            asked = {
                r for specifier in alternatives(package.supported) for r in _asked_for(specifier, listed)
            }
            self._stable[package] = [
                r for r in listed if r in asked or not (r.yanked or r.order.is_prerelease)
            ]
        return [*self._stable[package]]

    def tracked(self, name: str, since: str | None = None) -> list[Release]:
        since = since or self.packages[name].since
        releases = [release for release in self.stable(name) if within(release.version, f">={since}")]
        if not releases:
            raise Unavailable(f"the index has no stable release of {name} from {since} on")
        return releases

    def from_floor(self, name: str) -> list[Release]:
        """Those that the project allows, and those above its cap."""
        below = floor(self.packages[name].supported)
        releases = [r for r in self.tracked(name, "0" if ">" in below else None) if within(r.version, below)]
        if not releases:
            raise Unavailable(f"the index has no release of {name}{below}")
        return releases

    def supported(self, name: str) -> list[Release]:
        """Those that the project allows. They are older than `since` only if none is newer."""
        specifier = self.packages[name].supported
        for releases in (self.from_floor(name), self.stable(name)):
            if allowed := [release for release in releases if within(release.version, specifier)]:
                return allowed
        raise Unavailable(f"the index has no release of {name}{specifier}, which the project requires")

    def find(self, name: str, place: str, anonymous: bool = False) -> Release:
        """`place` is a version, a folder, an archive or git+URL@REF, which git may fetch `anonymous`ly."""
        try:
            version = Version(place)
        except InvalidVersion:
            return self._load(self.packages[name], place, anonymous)
        listed = {Version(release.order.public): release for release in self.listed(name)}
        if found := listed.get(Version(version.public)):
            return found
        if self.index.http.offline or name in self.index.stale:
            raise Unavailable(f"{name} {place} is not in the cached list of releases")
        raise BadUsage(f"the index has no {name} {place}{nearest_hint(place, map(str, listed))}")

    def allowed(self, release: Release, name: str) -> list[Release]:
        """The stable releases of another package that this release's own requirements admit."""
        specifier = requirement_on(release.open().requires, name, optional=True) or ""
        return [other for other in self.stable(name) if within(other.version, specifier)]

    def dependency(self, release: Release, name: str) -> Release:
        """The release of another package that an installer would have picked on this one's day."""
        allowed = self.allowed(release, name) or self.stable(name)
        if not allowed:
            raise Unavailable(f"the index has no stable release of {name}")
        allowed = [r for r in allowed if within(r.version, self.packages[name].supported)] or allowed
        day = release.uploaded[:10] or "9999"
        return ([other for other in allowed if other.uploaded[:10] <= day] or allowed[:1])[-1]

    def fingerprint(self, name: str) -> str:
        """Changes if the choice of a dependency from this package might."""
        if name not in self._fingerprints:
            ids = (release.id for release in self.stable(name))
            self._fingerprints[name] = digest(repr(self.packages[name]), *ids)
        return self._fingerprints[name]

    def _list(self, name: str) -> list[Release] | Unavailable:
        with self._locks[name]:
            if name not in self._listed:
                self.warnings.update(dict.fromkeys(self.packages[name].caveats))
                try:
                    self._listed[name] = [self._release(name, each) for each in self.index.archives(name)]
                except Unavailable as error:
                    self._listed[name] = error
            return self._listed[name]

    def _release(self, name: str, archive: Archive) -> Release:
        identity = digest(archive.url, archive.hash, str(archive.size))
        opener = partial(self._open, archive, self.packages[name])
        return Release(name, archive.version, identity, opener, archive.uploaded, archive.yanked)

    def _open(self, archive: Archive, package: Package) -> Files:
        with self._locks[archive]:
            if archive not in self._refused:
                try:
                    return self._open_cached(
                        archive, package.name, package.module, self.index.http, self.cache
                    )
                except Unavailable as error:
                    self._refused[archive] = str(error)
            raise Unavailable(self._refused[archive])

    def _load(self, package: Package, place: str, anonymous: bool) -> Release:
        files, version = local.load(place, package.name, package.module, self.index.http.offline, anonymous)
        if version is None:
            twin = self._most_like(package.name, files)
            version, files.requires = twin.version, files.requires or twin.open().requires
            self.warn(f"the copy states no version; it is checked as {twin}, which it resembles most")
        listed = self._list(package.name)
        same = [r for r in listed if r.version == version] if isinstance(listed, list) else []
        uploaded = same[0].uploaded if same else ""
        identity = digest(
            version, uploaded, *files.requires, *(p + files.key(p) for p in sorted(files.paths))
        )
        return Release(package.name, str(Version(version)), identity, lambda: files, uploaded)

    def _most_like(self, name: str, files: Files) -> Release:
        own = {(path, files.checksum(path)) for path in files.paths}

        def likeness(release: Release) -> float:
            other = release.open()
            theirs = {(path, other.checksum(path)) for path in other.paths}
            return len(own & theirs) / len(own | theirs) + len(files.paths & other.paths) / len(theirs) / 100

        releases = self.tracked(name)
        scores = dict(zip(releases, in_parallel(likeness, releases), strict=True))
        return max(reversed(releases), key=scores.__getitem__)


def _asked_for(specifier: str, listed: list[Release]) -> list[Release]:
    """By PEP 440 and PEP 592: pre-releases if one is named or nothing else fits, a yanked one if pinned."""
    specifiers = SpecifierSet(specifier)
    pinned = any(each.operator in ("==", "===") and "*" not in each.version for each in specifiers)
    usable = {release.order: release for release in listed if pinned or not release.yanked}
    return [usable[version] for version in specifiers.filter(usable)] if specifier else []


def requirement_on(requires: Iterable[str], name: str, optional: bool = False) -> str | None:
    """The version range that these requirements set on a package; with `optional`, also through extras."""
    required: list[str] = []
    by_extras: list[str] = []
    for requirement in filter(None, map(parse_requirement, requires)):
        if canonicalize_name(requirement.name) == name:
            applies = not requirement.marker or requirement.marker.evaluate({"extra": ""})
            (required if applies else by_extras).append(str(requirement.specifier))
    specifiers = required or (by_extras[:1] if optional else [])
    return ",".join(filter(None, specifiers)) if specifiers else None


@lru_cache(4096)
def parse_requirement(line: str) -> Requirement | None:
    try:
        return Requirement(line)
    except InvalidRequirement:
        return None
