"""Upstream's branches, as releases that have not shipped yet."""

import contextlib
import re
from dataclasses import replace

from regraft_compat.project.config import Config
from regraft_compat.sources import local
from regraft_compat.sources.catalog import Catalog
from regraft_compat.sources.files import Release


def branch(config: Config, catalog: Catalog, name: str, place: str) -> Release:
    """Its version ends in its ref, as in 1.21.0.dev0+main: a branch may state the version of a release."""
    with contextlib.chdir(config.root):  # where a relative path starts
        release = catalog.find(name, place)
    ref = ".".join(re.findall("[a-z0-9]+", local.url_and_ref(place)[1].lower())) or "branch"
    return replace(release, version=f"{release.version}{'.' if release.order.local else '+'}{ref}")
