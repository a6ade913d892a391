"""Put claims to releases, and keep the verdicts for as long as nothing they depend on changes."""

import contextlib
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import regraft.core
import regraft.rewriting
from regraft_compat.errors import Unavailable
from regraft_compat.kinds import Kind
from regraft_compat.parallel import MAX_REQUESTS, in_parallel, in_processes
from regraft_compat.sources.cache import code_digest, digest
from regraft_compat.sources.catalog import Access, Catalog, Package
from regraft_compat.sources.files import Files, Release
from regraft_compat.symbols.fact_store import FactStore
from regraft_compat.symbols.resolver import Resolver

_WORTH_PROCESSES = 12  # releases
_BATCH = 8  # neighbouring releases, which have most files in common, go to one process


class Verdict(NamedTuple):
    holds: bool | None
    message: str = ""
    kind: Kind = Kind.NONE
    subject: str = ""  # the name that it is about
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
    """One release, with the dependencies that it would have been installed with."""

    def __init__(self, release: Release, evaluator: "Evaluator") -> None:
        self.release, self.evaluator, self.catalog = release, evaluator, evaluator.catalog
        self.consulted: dict[str, str] = {}
        self._files: dict[str, Files | None] = {}
        self.resolver = Resolver(evaluator.fact_store, self._open)
        self.own_resolver = Resolver(evaluator.fact_store, self._open_own, isolated=True)

    def consult(self, package: str) -> None:
        self.consulted[package] = self.catalog.fingerprint(package)

    def close(self) -> None:
        """Free the facts that the resolvers hold now, without waiting for the cycle collector."""
        del self.resolver, self.own_resolver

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
                self._files[module] = self.catalog.dependency(self.release, package.name).open()
        return self._files[module]


Verdicts = dict[Claim, Verdict]
_Name = tuple[str, str]  # a release's package and id, by which another process finds it


class Evaluator:
    def __init__(
        self,
        catalog: Catalog,
        progress: Callable[[int, int], None] = lambda done, total: None,
        processes: int = 1,
    ) -> None:
        self.catalog, self.fact_store = catalog, FactStore(catalog.cache)
        self._progress, self._processes = progress, processes
        folders = [Path(__file__).parents[1] / name for name in ("claims", "symbols", "sources")]
        code = code_digest(*folders, *map(Path, [*regraft.core.__path__, *regraft.rewriting.__path__]))
        self._code = digest(code, *Kind, str(sys.version_info[:2]))
        self._storing = threading.Lock()

    def package_of(self, claim: Claim) -> str:
        return self.catalog.by_module[claim.module].name

    def ask_all(self, questions: Mapping[Release, Collection[Claim]]) -> dict[Release, Verdicts]:
        answers = {release: self._recall(release, claims) for release, claims in questions.items()}
        pending = {
            release: missing
            for release, claims in questions.items()
            if (missing := [claim for claim in claims if claim not in answers[release]])
        }

        def accept(release: Release, verdicts: list[Verdict]) -> None:
            answers[release].update(zip(pending.pop(release), verdicts, strict=True))
            self._progress(len(questions) - len(pending), len(questions))

        if self._processes > 1 and len(pending) >= _WORTH_PROCESSES:
            releases = {(release.package, release.id): release for release in pending}
            work = [(name, pending[release]) for name, release in releases.items()]
            batches = [dict(work[start : start + _BATCH]) for start in range(0, len(work), _BATCH)]
            setting = (tuple(self.catalog.packages.values()), self.catalog.access)
            evaluate = partial(_evaluate_batch, *setting, MAX_REQUESTS // self._processes)
            for answered, warnings in in_processes(evaluate, batches, self._processes):
                self.catalog.warnings.update(warnings)
                for name, verdicts in answered.items():
                    accept(releases[name], verdicts)
        if pending:
            for release, verdicts in self._evaluate_all(dict(pending), MAX_REQUESTS):
                accept(release, verdicts)
        return answers

    def ask(self, release: Release, claims: Collection[Claim]) -> Verdicts:
        """In this thread, as a claim that depends on another release must."""
        verdicts = self._recall(release, claims)
        missing = [claim for claim in claims if claim not in verdicts]
        verdicts.update(zip(missing, self._evaluate(release, missing), strict=True))
        return {claim: verdicts[claim] for claim in claims}

    def _recall(self, release: Release, claims: Collection[Claim]) -> Verdicts:
        known = self._load(release)["verdicts"]
        return {claim: _revived(known[claim.key]) for claim in claims if claim.key in known}

    def _evaluate_all(
        self, work: Mapping[Release, list[Claim]], threads: int
    ) -> Iterator[tuple[Release, list[Verdict]]]:
        yield from in_parallel(
            lambda release: (release, self._evaluate(release, work[release])), work, threads
        )
        self.fact_store.save()

    def _evaluate(self, release: Release, claims: list[Claim]) -> list[Verdict]:
        context, fresh, verdicts = Context(release, self), {}, []
        for claim in claims:
            try:
                verdict = claim.evaluate(context)
                fresh[claim.key] = None if verdict == HOLDS else verdict
            except Unavailable as error:
                verdict = Verdict(None, str(error), Kind.FAULT)
            except RecursionError:
                verdict = Verdict(None, f"{claim.symbol} is defined through too many steps")
            verdicts.append(verdict)
        context.close()
        if fresh:
            with self._storing:
                kept = self._load(release)
                kept["consulted"].update(context.consulted)
                kept["verdicts"].update(fresh)
                self.catalog.cache.store("verdicts", self._key(release), kept)
        return verdicts

    def _key(self, release: Release) -> str:
        return f"{self._code} {self.catalog.packages} {release} {release.id}"

    def _load(self, release: Release) -> dict:
        kept = self.catalog.cache.load("verdicts", self._key(release))
        try:
            if kept and all(self.catalog.fingerprint(name) == was for name, was in kept["consulted"].items()):
                return kept
        except Unavailable:
            pass
        return {"consulted": {}, "verdicts": {}}


def _revived(kept: list | None) -> Verdict:
    return Verdict(kept[0], kept[1], Kind(kept[2]), *kept[3:]) if kept else HOLDS


@cache
def _worker_evaluator(packages: tuple[Package, ...], access: Access) -> Evaluator:
    return Evaluator(Catalog({package.name: package for package in packages}, access))


def _evaluate_batch(
    packages: tuple[Package, ...], access: Access, threads: int, batch: dict[_Name, list[Claim]]
) -> tuple[dict[_Name, list[Verdict]], dict[str, None]]:
    """In a worker: the verdicts and the warnings. A release that it cannot find is left to the parent."""
    evaluator = _worker_evaluator(packages, access)
    work: dict[Release, list[Claim]] = {}
    for (package, identity), claims in batch.items():
        with contextlib.suppress(Unavailable):
            work |= {r: claims for r in evaluator.catalog.listed(package) if r.id == identity}
    answered = {(r.package, r.id): verdicts for r, verdicts in evaluator._evaluate_all(work, threads)}
    return answered, evaluator.catalog.warnings
