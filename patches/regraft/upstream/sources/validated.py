"""The digests of each method's source in the validated releases, and how another release compares."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from pathlib import Path

from regraft.upstream.sources.closure import Source

FILE = Path(__file__).with_name("validated.json")  # written by `nox -s tables`
SCHEMA = 1

Digests = frozenset[tuple[str, str]]  # of names and digests. Two modules may define the same name
Releases = Mapping[str, Digests]  # oldest first


@dataclass(frozen=True)
class Comparison:
    nearest: str | None  # the newest of the validated releases that differ least, if any was validated
    differing: tuple[str, ...]


def digests(sources: Iterable[Source]) -> Digests:
    return frozenset((source.name, source.digest) for source in sources)


def compare(found: Digests, releases: Releases) -> Comparison:
    """Methods from two releases may not work together, so all must be those of one release."""
    nearest = Comparison(None, differing(found, frozenset()))
    for release, validated in releases.items():
        names = differing(found, validated)
        if nearest.nearest is None or len(names) <= len(nearest.differing):
            nearest = Comparison(release, names)
    return nearest


def differing(found: Digests, validated: Digests) -> tuple[str, ...]:
    """The definitions that are changed or new, and those that are gone."""
    defined = {name for name, digest in validated if digest}
    return tuple(sorted({name for name, digest in found - validated if digest or name in defined}))


@cache
def validated_releases(target: str) -> Releases:
    stored = json.loads(FILE.read_text("utf-8"))
    if stored["schema"] != SCHEMA:
        raise ValueError(f"{FILE} has schema {stored['schema']}, not {SCHEMA}: install regraft again")
    trainer = stored["trainers"].get(target, {"releases": "", "sources": {}})
    order = trainer["releases"].split()
    releases: dict[str, set[tuple[str, str]]] = {release: set() for release in order}
    for name, variants in trainer["sources"].items():
        for digest, spans in variants.items():
            for first, _, last in (span.partition("..") for span in spans.split()):
                for release in order[order.index(first) : order.index(last or first) + 1]:
                    releases[release].add((name, digest))
    return {release: frozenset(pairs) for release, pairs in releases.items()}


def serialised(trainers: Mapping[str, Releases]) -> str:
    """The text of FILE: for each digest of each source, the spans of the releases that have it."""
    tables = {}
    for target, releases in trainers.items():
        holders: dict[tuple[str, str], list[str]] = defaultdict(list)
        for release, pairs in releases.items():
            defined = {name for name, digest in pairs if digest}
            for pair in (pair for pair in pairs if pair[0] in defined):
                holders[pair].append(release)
        order, sources = list(releases), defaultdict[str, dict[str, str]](dict)
        for name, digest in sorted(holders, key=lambda pair: (pair[0], order.index(holders[pair][0]), pair)):
            sources[name][digest] = _spans(order, holders[name, digest])
        tables[target] = {"releases": " ".join(order), "sources": sources}
    return json.dumps({"schema": SCHEMA, "trainers": tables}, indent=0) + "\n"


def _spans(order: Sequence[str], chosen: list[str]) -> str:
    runs = [list(run) for is_chosen, run in groupby(order, chosen.__contains__) if is_chosen]
    return " ".join(run[0] if len(run) == 1 else f"{run[0]}..{run[-1]}" for run in runs)
