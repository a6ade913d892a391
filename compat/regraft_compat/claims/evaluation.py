"""Put claims to releases, and keep the verdicts for as long as nothing they depend on changes."""

import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import regraft.rewriting
from regraft_compat.errors import Unavailable
from regraft_compat.parallel import in_parallel
from regraft_compat.sources.cache import code_digest, digest
from regraft_compat.sources.catalog import Catalog
from regraft_compat.sources.files import Files, Release
from regraft_compat.symbols.library import Library
from regraft_compat.symbols.resolver import Resolver

FAULT = "fault"  # the kind of a verdict that a failed download or an unparsable file left open


class Verdict(NamedTuple):
    holds: bool | None
    message: str = ""
    kind: str = ""  # of drift
    subject: str = ""  # the name that drifted
    value: Any = None  # JSON


HOLDS = Verdict(True)


@dataclass(frozen=True)
class Claim(ABC):
    """Something that may be true of a release. Its fields are all that its verdict depends on."""

    symbol: str

    @abstractmethod
    def evaluate(self, context: "Context") -> Verdict: ...

    @property
    def module(self) -> str:
        return self.symbol.partition(".")[0]

    @cached_property
    def key(self) -> str:
        return digest(repr(self))


class Context:
    """One release, with the companions that it would have been installed with."""

    def __init__(self, release: Release, evaluator: "Evaluator") -> None:
        self.release, self.evaluator, self.catalog = release, evaluator, evaluator.catalog
        self.consulted: dict[str, str] = {}
        self._files: dict[str, Files | None] = {}
        self.resolver = Resolver(evaluator.library, self._open)
        self.own_resolver = Resolver(evaluator.library, self._open_own, isolated=True)

    def consult(self, package: str) -> None:
        self.consulted[package] = self.catalog.fingerprint(package)

    def _open_own(self, module: str) -> Files | None:
        return self._open(module) if module == self.catalog.packages[self.release.package].module else None

    def _open(self, module: str) -> Files | None:
        if module not in self._files:
            package = self.catalog.by_module.get(module)
            if package is None:
                self._files[module] = None
            elif package.name == self.release.package:
                self._files[module] = self.release.open()
            else:
                self.consult(package.name)
                self._files[module] = self.catalog.companion(self.release, package.name).open()
        return self._files[module]


Verdicts = dict[Claim, Verdict]


class Evaluator:
    def __init__(
        self, catalog: Catalog, progress: Callable[[int, int], None] = lambda done, total: None
    ) -> None:
        self.catalog, self.library, self._progress = catalog, Library(catalog.cache), progress
        code = code_digest(Path(__file__).parents[1], Path(regraft.rewriting.__file__).parent)
        self._setting = digest(code, str(sys.version_info[:2]), repr(catalog.packages))
        self._saving = threading.Lock()

    def package_of(self, claim: Claim) -> str:
        return self.catalog.by_module[claim.module].name

    def ask_all(self, questions: Mapping[Release, Collection[Claim]]) -> dict[Release, Verdicts]:
        answers: dict[Release, Verdicts] = {}
        for release, verdicts in in_parallel(lambda r: (r, self.ask(r, questions[r])), questions):
            answers[release] = verdicts
            self._progress(len(answers), len(questions))
        self.library.save()
        return answers

    def ask(self, release: Release, claims: Collection[Claim]) -> Verdicts:
        known = self._load(release)["verdicts"]
        context, fresh, verdicts = Context(release, self), {}, {}
        for claim in claims:
            if claim.key in known:
                verdicts[claim] = Verdict(*known[claim.key]) if known[claim.key] else HOLDS
                continue
            try:
                verdicts[claim] = verdict = claim.evaluate(context)
                fresh[claim.key] = None if verdict == HOLDS else verdict
            except Unavailable as error:
                verdicts[claim] = Verdict(None, str(error), FAULT)
            except RecursionError:
                verdicts[claim] = Verdict(None, f"{claim.symbol} is defined through too many steps")
        if fresh:
            with self._saving:
                kept = self._load(release)
                merged = {
                    "consulted": kept["consulted"] | context.consulted,
                    "verdicts": kept["verdicts"] | fresh,
                }
                self.catalog.cache.store("verdicts", f"{self._setting} {release} {release.id}", merged)
        return verdicts

    def _load(self, release: Release) -> dict:
        kept = self.catalog.cache.load("verdicts", f"{self._setting} {release} {release.id}")
        try:
            if kept and all(self.catalog.fingerprint(name) == was for name, was in kept["consulted"].items()):
                return kept
        except Unavailable:
            pass
        return {"consulted": {}, "verdicts": {}}
