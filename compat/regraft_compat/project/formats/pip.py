"""Requirements files: includes, constraints and index options."""

import argparse
import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import parse_qs

from packaging.utils import canonicalize_name

from regraft_compat.errors import BadUsage
from regraft_compat.project.declarations import Declarations, Role, Selection
from regraft_compat.project.files import DEPTH_LIMIT, read_text
from regraft_compat.sources.http import printable
from regraft_compat.sources.settings import Location, Settings

_OPTIONS = argparse.ArgumentParser(add_help=False, exit_on_error=False, allow_abbrev=False)
for _flags in ("-r --requirement", "-c --constraint", "-e --editable", "-i --index-url", "-f --find-links"):
    _OPTIONS.add_argument(*_flags.split(), action="append", default=[])
for _flag in ("--extra-index-url", "--trusted-host", "--hash"):
    _OPTIONS.add_argument(_flag, action="append", default=[])
_OPTIONS.add_argument("--no-index", action="store_true")

_HASHED = "its hashes would no longer match; generate that file again"


def read(path: Path, found: Declarations, name: str) -> Selection:
    """The index that a file for one purpose names, such as PyTorch's, need not hold every package."""
    selection = Selection(name, [])
    seen: set[tuple[Path, Role]] = set()

    def include(file: Path, role: Role, depth: int) -> None:
        if depth > DEPTH_LIMIT:
            raise BadUsage(f"{path} includes files more than {DEPTH_LIMIT} deep, which is the limit")
        if (file, role) in seen:
            return
        seen.add((file, role))
        for spot, text, options in _entries(file):
            for entry in filter(None, [text, *options.editable]):
                if re.match(r"[./]|[\w+]+://|file:|\S+\.(whl|zip|tar\.gz)$", entry) and "@ " not in entry:
                    selection.unnamed.append(_unnamed(entry, file, found))
                else:
                    fixed = _HASHED if options.hash else ""
                    selection.lines += found.parse(entry, file, spot, role=role, fixed=fixed)
            for other in [*options.requirement, *options.constraint]:
                if (file.parent / other).is_file():
                    inner: Role = "constrains" if other in options.constraint else role
                    include((file.parent / other).resolve(), inner, depth + 1)
                else:
                    found.caveats[""].append(f"{file} includes {printable(other)}, which is no file here")
            if not text:
                _heed_indexes(options, file, found, alone=name == "requirements.txt")

    include(path.resolve(), "requires", 0)
    return selection


def _entries(file: Path) -> Iterator[tuple[range, str, argparse.Namespace]]:
    """Each line, joined with its continuations, as its requirement and its options."""
    parts: list[str] = []
    plain = _OPTIONS.parse_args([])
    # Only a comment can be other than ASCII.
    for number, physical in enumerate([*read_text(file, "replace").splitlines(), ""]):
        physical = re.sub(r"(^|\s)#.*", "", physical).rstrip()
        parts.append(physical.removesuffix("\\"))
        if physical.endswith("\\"):
            continue
        joined = re.sub(r"\$\{([A-Z0-9_]+)\}", lambda m: os.environ.get(m[1]) or m[0], "".join(parts))
        text, *flags = re.split(r"(?:^|\s)(?=-)", joined, maxsplit=1)
        try:
            options = _OPTIONS.parse_known_args(shlex.split(flags[0]))[0] if flags else plain
        except (argparse.ArgumentError, ValueError):  # the message may quote a password
            raise BadUsage(f"{file}:{number + 1}: an option lacks its value or a closing quote") from None
        if joined.strip():
            yield range(number + 1 - len(parts), number + 1), text.strip(), options
        parts = []


def _unnamed(entry: str, file: Path, found: Declarations) -> str:
    """A path or a URL. Which package it holds can only be guessed."""
    address, _, fragment = entry.partition("#")
    [guess, *_] = parse_qs(fragment).get("egg") or [address.rstrip("/").rpartition("/")[2]]
    if name := re.match(r"[A-Za-z][\w-]*?(?=-\d|[^\w-]|$)", guess):
        found.note_url(canonicalize_name(name[0]), address, file)
    return entry


def _heed_indexes(options: argparse.Namespace, file: Path, found: Declarations, alone: bool) -> None:
    try:
        extra = [Location.of(url, file.parent) for url in options.extra_index_url]
        extra += [Location.of(url, file.parent, flat=True) for url in options.find_links]
        default = Location.of(options.index_url[-1], file.parent) if options.index_url else None
    except BadUsage as error:
        found.caveats[""].append(f"{file}: {error}, so that index is not asked; is a variable in it unset?")
        return
    named = (
        Settings(default, no_index=options.no_index)
        if alone
        else Settings(preferred=(default,) if default else ())
    )
    more = Settings(extra=tuple(extra), trusted_hosts=tuple(options.trusted_host))
    found.indexes = found.indexes.over(named).over(more)
