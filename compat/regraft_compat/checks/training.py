"""A project's training results: those that it supplies, and those that `cap --run` records."""

import json
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

from packaging.version import Version

from regraft.core.files import shipped_matrix
from regraft_compat.disk import Refused
from regraft_compat.errors import BadUsage
from regraft_compat.project.config import Config
from regraft_compat.project.files import read_text, replace_file
from regraft_compat.scanning.files import find_documents, read_source
from regraft_compat.sources.cache import digest
from regraft_compat.sources.files import Release

_SCHEMA = 1
_RUNS = "runs"
OWN_RESULT = "regraft"  # a key that only regraft's own results have
# regraft's own folders. A result in one can speak against a release, and never validates it alone.
FURTHER_SUITES = ("families", "adapters", "options", "random")


@dataclass
class Results:
    passed: set[Version] = field(default_factory=set)
    failed: set[Version] = field(default_factory=set)
    stale: set[Version] = field(default_factory=set)  # `cap --run` passed with these, on other code
    by_suite: dict[str, set[Version]] = field(default_factory=dict)  # what passed each demanded suite

    def proves(self, release: Release) -> bool:
        return public(release.version) in self.passed - self.failed and not self.lacks(release.version)

    def lacks(self, version: str) -> list[str]:
        """The demanded suites that this version has not passed."""
        return [suite for suite, passed in self.by_suite.items() if public(version) not in passed]

    def __bool__(self) -> bool:
        return bool(self.passed or self.failed or self.stale or self.by_suite)


def public(version: str) -> Version:
    return Version(Version(version).public)


def read(config: Config, package: str, warn: Callable[[str], None]) -> Results:
    """A failure counts against the package that its file is named for."""
    trained = Results(by_suite={suite: set() for suite in config.suites.get(package, ())})
    source = cache(partial(source_digest, config))
    is_shipped = config.training.resolve().is_relative_to(shipped_matrix().resolve())
    folders = {"", _RUNS, *trained.by_suite, *(FURTHER_SUITES if config.is_regraft else ())}
    for path in sorted(path for folder in folders for path in (config.training / folder).glob("*.json")):
        try:
            result = json.loads(read_text(path))
            if result["schema"] != _SCHEMA:
                raise BadUsage(f"{path} has schema {result['schema']}; this regraft reads schema {_SCHEMA}")
            if not (stated := result["versions"].get(package)):
                continue
            named = path.stem.rpartition("+")[2].startswith(f"{package}-")
            versions = {public(stated), *map(public, result.get("skipped", []) if named else [])}
            is_run = path.parent == config.training / _RUNS
            stale = is_run and result["source"] != source()
            if not is_run and not config.is_regraft and (OWN_RESULT in result or is_shipped):
                warn(f"{config.training} holds regraft's own training results, which do not count here")
                continue
            if result["passed"] is True:
                if is_run or path.parent == config.training:
                    (trained.stale if stale else trained.passed).update(versions)
                elif path.parent.name in trained.by_suite:
                    trained.by_suite[path.parent.name].update(versions)
            elif named and not stale:
                trained.failed |= versions
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise BadUsage(f"{path} is not a training result: {error!r}") from None
    trained.stale -= trained.passed
    return trained


def record(config: Config, release: Release, result: Mapping[str, Any]) -> None:
    path = config.training / _RUNS / f"{release.package}-{public(release.version)}.json"
    content = {"schema": _SCHEMA, **result, "source": source_digest(config)}
    replace_file(path, f"{json.dumps(content, indent=1)}\n".encode())


def source_digest(config: Config) -> str:
    """Of the project's Python files, tests included, whatever line endings a checkout gives them."""
    paths = find_documents([config.root], config.root, (), lambda problem: None, lambda skipped: None)
    named = {
        Path(os.path.relpath(path, config.root)).as_posix(): path for path in paths if path.suffix == ".py"
    }
    named.pop("setup.py", None)  # --write edits it
    parts = []
    for name, path in sorted(named.items()):
        with suppress(Refused):
            parts.append(digest(name, read_source(path).replace(b"\r\n", b"\n")))
    return digest(*parts)
