"""Which hosts get the user's variables and credentials. What a project's files say is never consent."""

import contextlib
import netrc
import os
import posixpath
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from regraft_compat.errors import BadUsage
from regraft_compat.sources.settings import VARIABLE, Location, Settings
from regraft_compat.sources.urls import local_path, origin, printable

_THIS_MACHINE = ("localhost", "127.0.0.1", "::1")
OPT_IN = "if you trust that host, pass --send-credentials-to HOST or set REGRAFT_SEND_CREDENTIALS_TO"


class Consent:
    def __init__(self, hosts: Iterable[str], own: Iterable[Location]) -> None:
        """`hosts` are those that the user opts in to, and `own` the indexes of the user's own settings."""
        given = " ".join([*hosts, os.environ.get("REGRAFT_SEND_CREDENTIALS_TO", "")]).replace(",", " ")
        self._hosts = [origin(host if "://" in host else f"//{host}") for host in given.split()]
        self._own = [*own]
        self._told = {origin(each.url)[1] for each in self._own}  # hosts that get something of the user's

    def covers(self, url: str) -> bool:
        """Whether the user has named this URL's host."""
        _, host, port = place = origin(url)
        is_chosen = any(each[1] == host and each[2] in (None, port) for each in self._hosts)
        return bool(host) and (is_chosen or any(origin(each.url) == place for each in self._own))

    def expand(self, text: str) -> str:
        """A URL or a path with its variables filled in. Raises BadUsage if another host would learn them."""
        filled = VARIABLE.sub(lambda found: os.environ.get(found[1]) or found[0], text)
        is_url = re.match(r"[\w+.-]{2,}:|[/\\]{2}", re.sub("^file://(?=/)", "", filled.strip()))
        is_local = not is_url and filled.isprintable()  # URL parsers drop control characters
        if filled == text or is_local or self.covers(filled):
            return filled
        first, *others = names = list(dict.fromkeys(VARIABLE.findall(text)))
        # A variable that holds a URL may go to that URL's host. The project chose it, so no other may.
        if not others and origin(filled)[1] and origin(filled) == origin(os.environ[first]):
            self._told.add(origin(filled)[1])
            return filled
        raise BadUsage(
            f"{printable(text)} is not asked, because it would send {', '.join(names)} to a host that only "
            f"the project names; {OPT_IN}"
        )

    def admit(self, project: Settings, warn: Callable[[str], None]) -> Settings:
        """A project's settings, with what the user lets each of its indexes have."""

        def admitted(location: Location) -> Location | None:
            if not location.template:
                return location.logged_in() if self._may_log_in(location) else location
            text, folder = location.template
            try:
                text = self.expand(text)
            except BadUsage as error:
                return replace(location, withheld=str(error))
            with contextlib.suppress(BadUsage):
                found = Location.of(text, folder, location.flat)
                if not found.url.startswith("file:") or local_path(found.url).exists():
                    return found
            warn(
                f"{location.url} is no URL or folder, so that index is not asked; is a variable in it unset?"
            )
            return None

        def is_users(host: str) -> bool:
            name = origin(host if "://" in host else f"//{host}")[1]
            return name in self._told and not self.covers(f"//{name}")

        project = project.with_locations(admitted)
        # A project cannot turn off the certificate check of a host that gets the user's credentials.
        return replace(project, trusted_hosts=tuple(h for h in project.trusted_hosts if not is_users(h)))

    def _may_log_in(self, location: Location) -> bool:
        """UV_INDEX_NAME_PASSWORD names no host. Unless the user does, it does not leave this machine."""
        if namesakes := [each for each in self._own if each.login == location.login != ""]:
            return any(origin(each.url) == origin(location.url) for each in namesakes)
        return self.covers(location.url) or origin(location.url)[1] in _THIS_MACHINE

    def identifies(self, url: str, settings: Settings) -> bool:
        """Whether what names no host, a client certificate or .netrc's default, may be shown here.

        The user's indexes may link to other hosts. A link cannot be told from one that a project planted.
        """
        own = {each.url for each in self._own}
        return self.covers(url) or all(self.covers(at.url) or at.url in own for at in settings.locations)

    def login(self, url: str, settings: Settings) -> tuple[str, str] | None:
        """That of the index on this host whose path is nearest, or else .netrc's."""
        scheme, host, _ = place = origin(url)
        given = [
            (len(posixpath.commonpath([url, each.url])), each.credentials)
            for each in settings.locations
            if each.credentials and origin(each.url) in (place, ("http", host, 80) * (scheme == "https"))
        ]
        if given:
            return max(given, key=lambda each: each[0])[1]
        entries, is_open = netrc_entries(), self.identifies(url, settings)
        is_private = is_open or scheme == "https" or host in _THIS_MACHINE
        entry = (is_private and entries.get(host)) or (is_open and entries.get("default"))
        return (entry[0] or entry[1] or "", entry[2] or "") if entry else None


def netrc_entries() -> dict[str, tuple[str, str, str]]:
    for name in [os.environ["NETRC"]] if "NETRC" in os.environ else ["~/.netrc", "~/_netrc"]:
        with contextlib.suppress(OSError, UnicodeError, netrc.NetrcParseError):
            return netrc.netrc(Path(os.path.expanduser(name))).hosts
    return {}
