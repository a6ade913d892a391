"""Apply the declared patches to the installed packages, and say what became of each."""

import difflib
import os
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import metadata
from typing import Literal

from regraft import caps, hooks, notices
from regraft.rewriting import Patch, RuleMiss
from regraft.rewriting.installing import Installer
from regraft.rules import PATCHES

State = Literal["applied", "not needed", "refused", "disabled", "not applied"]

installer = Installer(hooks)
_outcomes: dict[str, tuple[State, str]] = {}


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
    """Each patch by name. Prints as a readable list."""

    def __repr__(self) -> str:
        return "\n".join(map(str, self.values()))


def patch() -> Report:
    """Patch TRL's trainers in place. Calling it again changes nothing."""
    apply(PATCHES)
    return report()


def unpatch() -> None:
    """Give every rewritten method its stock code back."""
    installer.undo()
    _outcomes.clear()
    notices.clear()


def report() -> Report:
    """What became of each patch, and what its fast path has done so far."""
    result = Report()
    for name in (declared.name for declared in PATCHES):
        state, reason = _outcomes.get(name, ("not applied", ""))
        result[name] = PatchReport(name, state, reason, (*notices.notes[name],), {**notices.counts[name]})
    return result


def is_applied(name: str) -> bool:
    return name in _outcomes and _outcomes[name][0] == "applied"


def apply(patches: Iterable[Patch]) -> None:
    versions, disabled = installed_versions(), _disabled()
    for declared in patches:
        if is_applied(declared.name):
            continue
        if declared.name in disabled:
            _outcomes[declared.name] = ("disabled", "by REGRAFT_DISABLE")
        else:
            _apply_one(declared, versions)


def installed_versions() -> dict[str, str]:
    """The version of each installed package that a rule targets."""
    versions = {}
    for package in {"trl", "torch", "transformers"} | {rule.package for p in PATCHES for rule in p.rules}:
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            if package in ("trl", "torch", "transformers"):
                raise ImportError(
                    "regraft's trainers need TRL, transformers and torch, which are not all installed. "
                    'Install regraft with its "train" extra: in a checkout, pip install ".[train]"'
                ) from None
    return versions


def _apply_one(declared: Patch, versions: dict[str, str]) -> None:
    rules, release = declared.rules_for(versions), f"trl {versions['trl']}"
    if not rules:
        _outcomes[declared.name] = ("not needed", f"no rule is for {release}")
        return
    try:
        installer.install(rules, versions)
    except RuleMiss as miss:
        _outcomes[declared.name] = ("refused", str(miss))
        notices.fallback(declared.name, f"refused, so stock code runs: {miss}")
        return
    _outcomes[declared.name] = ("applied", "")
    if caps.above_cap("trl", versions["trl"]):
        notices.warn("trl", f"{release} is above regraft's cap: its anchors match, but it was never trained")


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
