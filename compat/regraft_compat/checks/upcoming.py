"""Upstream's branches, as releases that have not shipped yet."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from regraft_compat.errors import BadUsage, Unavailable
from regraft_compat.project.config import Config
from regraft_compat.sources import local
from regraft_compat.sources.catalog import Catalog
from regraft_compat.sources.credentials import OPT_IN
from regraft_compat.sources.files import Release
from regraft_compat.sources.urls import without_credentials


def listed(config: Config, packages: Sequence[str], required: bool) -> list[tuple[str, str]]:
    """Each package with each of its branches."""
    names = list(dict.fromkeys(packages))
    branches = [(name, place) for name in names for place in config.upcoming.get(name, ())]
    if required and not branches:
        raise BadUsage(
            f"no branch of {', '.join(names)} is listed: "
            'add upcoming = ["git+URL@REF"] under [tool.regraft.packages.NAME]'
        )
    return branches


def branch(config: Config, catalog: Catalog, name: str, place: str) -> Iterator[Release]:
    """Its version ends in its ref, as in 1.21.0.dev0+main: a branch may state the version of a release."""
    url, ref = local.url_and_ref(place)
    is_remote = not (url.startswith("file:") or (config.root / url).exists())
    # As in git@host:path, which is ssh.
    address = url if "://" in url else f"ssh://{url.replace(':', '/', 1)}"
    anonymous = is_remote and place not in config.shipped_branches
    anonymous &= not catalog.index.http.consent.covers(address)
    try:
        with contextlib.chdir(config.root):  # where a relative path starts
            release = catalog.find(name, place, anonymous)
    except Unavailable as error:
        hint = f"\nOnly the project names it, so git ran without your credentials; {OPT_IN}" * anonymous
        raise Unavailable(f"{without_credentials(place)} was not checked: {error}{hint}") from None
    ref = ".".join(re.findall("[a-z0-9]+", ref.lower())) or "branch"
    yield replace(release, version=f"{release.version}{'.' if release.order.local else '+'}{ref}")
