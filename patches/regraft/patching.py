"""Apply the declared patches to the installed packages, and say what became of each."""

import contextlib
import difflib
import importlib
import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from types import ModuleType

from packaging.requirements import Requirement

from regraft import features
from regraft.core import caps, changes, notices, state
from regraft.core.outcomes import State, is_applied, outcomes, waiting
from regraft.features import kinds
from regraft.features.release_trial.rules import TRIAL
from regraft.features.repairs import rules as repairs
from regraft.features.summary import ledger
from regraft.rewriting import Patch, RuleMiss
from regraft.rewriting.installing import Installer
from regraft.trainers import TRAINERS

PATCHES = (*features.PATCHES, *(declared for spec in TRAINERS.values() for declared in spec.patches))


class Hooks:
    """What a replacement calls `_regraft`: `_regraft.dpo.f` is `f` in the `hooks` module of the folder `dpo`.

    Each loads on first use, so applying a patch costs no import that its calls do not need.
    """

    def __getattr__(self, folder: str) -> ModuleType:
        for parent in ("trainers", "features"):
            # pickle and inspect ask whatever is in a module's globals for names that it does not have.
            if (Path(__file__).parent / parent / folder / "hooks.py").is_file():
                vars(self)[folder] = module = importlib.import_module(f"regraft.{parent}.{folder}.hooks")
                return module
        raise AttributeError(f"no trainer or feature named {folder!r} has hooks")


_hooks = Hooks()
installer = Installer(_hooks)
_in_progress: set[str] = set()  # applying a repair imports its module, which asks for the repair
_REQUIRED = ("trl", "transformers", "torch")
_version = cache(metadata.version)  # a package that is missing is looked for again


@dataclass(frozen=True)
class PatchReport:
    name: str
    state: State
    reason: str
    notes: tuple[str, ...]  # what happened in training: the tier chosen, each fallback
    counts: dict[str, int]

    def __str__(self) -> str:
        lines = [f"{self.name}: {self.state}" + (f" ({self.reason})" if self.reason else ""), *self.notes]
        if self.counts:
            lines.append(", ".join(f"{event}: {times}" for event, times in self.counts.items()))
        return "\n  ".join(lines)


class Report(dict[str, PatchReport]):
    """Each patch by name, with those first that have something to say. Prints as a readable list."""

    def __repr__(self) -> str:
        sections = {
            "In this run": [str(entry) for entry in self.values() if _rank(entry) < _QUIET],
            "The rest": [str(entry) for entry in self.values() if _rank(entry) >= _QUIET],
        }
        return "\n\n".join("\n".join([f"{title}:", *lines]) for title, lines in sections.items() if lines)


_QUIET = 3


def _rank(entry: PatchReport) -> int:
    if entry.name == "upstream":
        return _QUIET + 1
    if entry.state == "refused":
        return 0
    if entry.counts and entry.name in TRAINERS:
        return 1
    return 2 if entry.counts or entry.notes else _QUIET


def patch() -> Report:
    """Patch TRL's trainers in place. Calling it again changes nothing."""
    apply(PATCHES)
    return report()


def unpatch() -> None:
    """Undo every change to upstream and forget every model. Repairs stay: TRL would not run without them."""
    changes.undo_all()
    state.forget()
    outcomes.clear()
    waiting.clear()
    notices.clear()
    repair_imported_modules()


def report(trainer: object = None) -> Report:
    """What became of each patch, and what its fast path has done so far.

    For a trainer, only its patches, and only its own counts. A name such as "dpo" stands for all of its kind.
    """
    kind = None if trainer is None else _kind_of(trainer)
    own = None if trainer is None or isinstance(trainer, str) else ledger.of(trainer).totals()
    declared = {patch.name: patch for patch in PATCHES}
    chosen = [name for name, patch in declared.items() if kind is None or kind in patch.trainers]
    heard = (name for table in (notices.notes, notices.counts) for name, found in table.items() if found)
    parts = [name for name in dict.fromkeys(heard) if name not in (*declared, "trl")]
    entries = []
    for name in (*chosen, *parts):  # a part, such as the GPU kernels, serves several patches
        state, reason = outcomes.get(name, ("applied" if name in parts else "not applied", ""))
        counts = notices.counts[name] if own is None else own.of(name)
        entries.append(PatchReport(name, state, reason, (*notices.notes[name],), {**counts}))
    if wrapped := changes.listed():
        entries.append(PatchReport("upstream", "applied", "", tuple(wrapped), {}))
    return Report((entry.name, entry) for entry in sorted(entries, key=_rank))


def _kind_of(trainer: object) -> str:
    spec = TRAINERS.get(trainer) if isinstance(trainer, str) else kinds.of_trainer(trainer)
    if spec is None:
        given = repr(trainer) if isinstance(trainer, str) else f"a {type(trainer).__name__}"
        raise ValueError(f"report() takes a trainer or its name ({', '.join(TRAINERS)}), not {given}")
    if not isinstance(trainer, str) and outcomes.get("summary", ("",))[0] in ("disabled", "refused"):
        raise ValueError(
            f"one trainer's counts need the patch summary, which is off: use report({spec.name!r})"
        )
    return spec.name


def apply(patches: Iterable[Patch]) -> None:
    versions = installed_versions()
    if missing := [package for package in _REQUIRED if package not in versions]:
        raise ImportError(
            f"regraft's trainers need {', '.join(missing)}, which this environment lacks. "
            'Install regraft with its "train" extra: in a checkout, pip install ".[train]"'
        )
    applied: list[str] = []
    refused: dict[str, list[str]] = {}
    for declared in patches:
        if is_applied(declared.name) or declared.name in (*_in_progress, *waiting):
            continue
        _in_progress.add(declared.name)
        try:
            if package := _apply_one(declared, versions):
                refused.setdefault(package, []).append(declared.name)
            elif is_applied(declared.name):
                applied.append(declared.name)
        finally:
            _in_progress.remove(declared.name)
    _announce(applied, refused, versions["trl"])


def installed_versions() -> dict[str, str]:
    """The version of each installed package that the trainers need or a rule targets."""
    versions = {}
    for package in {*_REQUIRED, *(rule.package for declared in PATCHES for rule in declared.rules)}:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = _version(package)
    return versions


def repairs_for(module: str) -> list[Patch]:
    """The repairs of a module that this environment needs and the user allows."""
    versions = installed_versions()
    return [
        repair
        for repair in repairs.PATCHES
        if all(package in versions for package in _REQUIRED)
        and any(repairs.module_of(rule) == module for rule in repair.rules_for(versions))
        and not _reason_to_skip(repair, versions)
    ]


def repair_imported_modules() -> None:
    for module in repairs.MODULES:
        if module in sys.modules and (needed := repairs_for(module)):
            apply(needed)


def _reason_to_skip(declared: Patch, versions: dict[str, str]) -> tuple[State, str] | None:
    if declared.name in _disabled():
        return "disabled", "by REGRAFT_DISABLE"
    if not declared.rules_for(versions):
        return "not needed", f"nothing to patch in trl {versions['trl']}"
    if declared.needed_with:
        cause = Requirement(declared.needed_with)
        if cause.name not in versions or not caps.within(versions[cause.name], cause.specifier):
            return "not needed", f"only with {cause}"
    return None


def _apply_one(declared: Patch, versions: dict[str, str]) -> str | None:
    """Record the patch's outcome. If it is refused, return the package whose code it does not fit."""
    if skipped := _reason_to_skip(declared, versions):
        outcomes[declared.name] = skipped
        return None
    # A repair reads nothing of a trainer, and must be there before one can be imported.
    is_of_one = len(declared.trainers) == 1 and declared not in repairs.PATCHES
    spec = TRAINERS[declared.trainers[0]] if is_of_one else None
    if spec and (gone := spec.missing_attributes()):
        outcomes[declared.name] = ("refused", f"this TRL has no {', '.join(gone)}")
        return "trl"
    unvalidated = spec and (first := spec.first_of(declared)) and spec.unvalidated(first)
    if unvalidated and not is_applied(TRIAL.name):
        outcomes[declared.name] = ("refused", f"{unvalidated}, and the patch {TRIAL.name} is off")
        return "trl"
    try:
        if unvalidated:
            installer.stage(declared.rules_for(versions), versions)
            waiting[declared.name] = partial(_install, declared, versions, "it passed the release trial")
            outcomes[declared.name] = ("not applied", f"it waits for the release trial: {unvalidated}")
        else:
            _install(declared, versions, _outside_range(versions["trl"]))
    except RuleMiss as miss:
        outcomes[declared.name] = ("refused", str(miss))
        return miss.rule.package
    if declared.name in TRAINERS and is_applied("guards-options"):
        _hooks.guards.explain_keywords(TRAINERS[declared.name])  # a generated `__init__` has no source
    return None


def _install(declared: Patch, versions: dict[str, str], remark: str) -> None:
    installer.install(declared.rules_for(versions), versions)
    outcomes[declared.name] = ("applied", remark)


def _outside_range(version: str) -> str:
    if caps.within(version, caps.supported()["trl"]):
        return ""
    side = "above regraft's cap" if caps.above_cap("trl", version) else "older than regraft supports"
    return f"trl {version} is {side}: the patches fit it, but no training run has validated them on it"


def _announce(applied: list[str], refused: dict[str, list[str]], version: str) -> None:
    """Give one message for each package that differs. `refused` has the patches by that package."""
    if applied and (outside := _outside_range(version)):
        tell = notices.note if waiting or "trl" in refused else notices.warn  # one cause, one message
        tell("trl", f"{outside}. For a validated release, install 'trl{caps.supported()['trl']}'")
    for package, patches in refused.items():
        if new := [name for name in patches if name not in notices.announced]:
            notices.announce(
                f"the installed {package} {_version(package)} has code that regraft does not fit, so stock "
                f"code runs in place of: the patch{'es' * (len(new) > 1)} {', '.join(new)}. Install a "
                f"published, unedited release within '{package}{caps.supported().get(package, '')}'. "
                "`regraft doctor` checks the versions, and regraft.report() names the code that differs"
            )
            notices.announced.update(new)


def _disabled() -> set[str]:
    """A name also turns off the patches under it: `grpo` covers `grpo-regroup`."""
    names = [declared.name for declared in PATCHES]
    disabled: set[str] = set()
    for word in filter(None, map(str.strip, os.environ.get("REGRAFT_DISABLE", "").split(","))):
        chosen = {name for name in names if word in ("all", name) or name.startswith(f"{word}-")}
        if not chosen:
            hint = "".join(f" Did you mean {near}?" for near in difflib.get_close_matches(word, names, 1))
            raise ValueError(f"REGRAFT_DISABLE names no patch {word!r}.{hint} Patches: {', '.join(names)}")
        disabled |= chosen
    return disabled
