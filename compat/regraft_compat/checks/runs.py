"""Run a project's own tests with release after release, to find the first that fails them."""

import re
import tempfile
import time
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from regraft_compat.checks import installable, training
from regraft_compat.errors import BadUsage, Unavailable, nearest_hint
from regraft_compat.project.config import Config
from regraft_compat.project.declarations import Selection
from regraft_compat.project.environment import Environment, Unsolvable
from regraft_compat.sources.catalog import Catalog
from regraft_compat.sources.files import Release

_FOR_TESTS = re.compile(r"(requirements[-_/]?)?(dev|tests?|testing)([-_]requirements)?(\.txt)?")


@dataclass(frozen=True)
class Tests:
    command: str
    extras: tuple[str, ...] = ()
    requirements: tuple[str, ...] = ()
    python: str | None = None
    dated: bool = False
    every: bool = False
    seconds: float = 3600
    tell: Callable[[str], None] = lambda progress: None


@dataclass(frozen=True)
class Attempt:
    version: str
    outcome: Literal["passed", "failed", "timed out", "cannot be installed"]
    seconds: float
    output: str = ""
    versions: dict[str, str] = field(default_factory=dict)  # of the tracked packages


class Runner:
    def __init__(
        self, config: Config, catalog: Catalog, tests: Tests, environment: Environment, lists: list[Selection]
    ) -> None:
        self._config, self._catalog, self._environment, self._lists = config, catalog, environment, lists
        self.tests = tests
        self.attempts: dict[Release, Attempt] = {}
        self.skipped: list[Release] = []  # taken to pass, since they lie between two that do

    def passing(self, path: Sequence[Release], start: Release | None) -> list[Release]:
        """Those before the first that fails. `start` comes before them all, and must pass if one fails."""
        if not path:
            return []
        if self.tests.every:
            count = next((place for place, each in enumerate(path) if not self.passes(each)), len(path))
            if not count:
                self._demand(start)
        elif self.passes(path[-1]):
            count = len(path)
        else:
            self._demand(start)
            count = bisect_left(path, True, hi=len(path) - 1, key=lambda each: not self.passes(each))
        if skipped := [each for each in path[:count] if each not in self.attempts]:
            self.skipped += skipped
            self._record(path[count - 1], skipped)
        return list(path[:count])

    def newest_that_passes(self, releases: Sequence[Release]) -> int | None:
        """The place of one, looked for from the newest back in steps that double."""
        places = [max(0, len(releases) - 2**step) for step in range(len(releases).bit_length() + 1)]
        return next((place for place in places if self.passes(releases[place])), None)

    def passes(self, release: Release) -> bool:
        if release not in self.attempts:
            self.tests.tell(f"{release}: installing and running")
            self.attempts[release] = attempt = self._attempt(release)
            self.tests.tell(f"{release}: {attempt.outcome} ({attempt.seconds:.0f} s)")
            if attempt.versions:
                self._record(release, [])
        return self.attempts[release].outcome == "passed"

    def _demand(self, start: Release | None) -> None:
        if start and not self.passes(start):
            attempt = self.attempts[start]
            raise Unavailable(
                f"the command does not pass with {start}, which the project allows ({attempt.outcome}), "
                f"so no other release can be blamed:\n{attempt.output}"
            )

    def _attempt(self, release: Release) -> Attempt:
        tests, began = self.tests, time.monotonic()
        if tests.dated and not release.uploaded:
            raise BadUsage(f"--dated needs the day of {release}, which the index does not state")
        day = release.uploaded[:10] if tests.dated else ""
        try:
            installed = self._environment.install(release.version, self._lists, tests.requirements, day)
        except Unsolvable as error:
            return Attempt(
                release.version, "cannot be installed", round(time.monotonic() - began, 1), str(error)
            )
        finished = self._environment.run(tests.command, tests.seconds)
        if not finished.imported and finished.status in (0, 126, 127):  # the shell's "cannot run that"
            raise BadUsage(
                f"the command ended with status {finished.status} and never imported {release.package} from "
                f"the environment that was made for it. If that lacks the program, add it with --with or "
                f"--extra.\n{finished.output}".strip()
            )
        if others := sorted(finished.imported - {installed[release.package]}):
            raise BadUsage(
                f"the command imported another {release.package} ({others[0]}) in place of {release}. "
                "It must not install the project's requirements again, or find a copy on its path."
            )
        versions = {name: installed[name] for name in self._config.packages if name in installed}
        seconds = round(time.monotonic() - began, 1)
        if finished.status == 0:
            return Attempt(release.version, "passed", seconds, "", versions)
        return Attempt(
            release.version, "failed" if finished.status else "timed out", seconds, finished.output, versions
        )

    def _record(self, release: Release, skipped: Sequence[Release]) -> None:
        attempt = self.attempts[release]
        result = {
            "versions": attempt.versions,
            "passed": attempt.outcome == "passed",
            "command": self.tests.command,
        }
        try:
            training.record(self._config, release, result | {"skipped": [each.version for each in skipped]})
        except Unavailable as error:
            self._catalog.warn(f"{error}; the result is not recorded")


@contextmanager
def runner(config: Config, catalog: Catalog, tests: Tests, current: Release) -> Iterator[Runner]:
    """One environment serves every release, so that what they share is installed and compiled once."""
    lists = _lists(config, tests, current)
    # Beside uv's cache, from which files can then be linked.
    near = catalog.cache.folder if catalog.cache.folder.is_dir() else None
    with tempfile.TemporaryDirectory(prefix="run-", dir=near, ignore_cleanup_errors=True) as folder:
        environment = Environment(
            Path(folder).resolve(), config.root, config.packages[current.package], catalog.index
        )
        environment.create(tests.python, config.declarations.python)
        yield Runner(config, catalog, tests, environment, lists)


def _lists(config: Config, tests: Tests, current: Release) -> list[Selection]:
    """The base requirements, those for tests, and a list that has the cap if none of these does."""
    every = config.declarations.selections
    names = {selection.name for selection in every} - {""}
    if unknown := [name for name in tests.extras if name not in names]:
        hint = nearest_hint(unknown[0], names)
        raise BadUsage(f"the project has no extra, group or requirements file {unknown[0]!r}{hint}")
    wanted = tests.extras or [name for name in names if _FOR_TESTS.fullmatch(name)]
    chosen = [selection for selection in every if selection.is_base or selection.name in wanted]
    holders = [each.selection for each in installable.reaching(config, current.package, current.version)]
    return chosen if any(holder in chosen for holder in holders) else chosen + holders[:1]
