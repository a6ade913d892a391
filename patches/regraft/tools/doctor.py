"""Will this environment work? Read what is installed, then train each trainer for a moment."""

import contextlib
import io
import logging
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, replace
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import regraft
from regraft.core import caps
from regraft.tools import config_file
from regraft.trainers import TRAINERS

if TYPE_CHECKING:  # the doctor must run where torch does not
    from regraft.features.release_trial.settings import Settings
    from regraft.trainers.shared.verdict import Verdict


@dataclass(frozen=True)
class Problem:
    text: str
    constraint: str  # to install; it ends the problem
    fatal: bool = True


def versions() -> dict[str, str | None]:
    """Of each package that regraft caps; None where it is not installed."""
    return {name: installed(name) for name in ("trl", "transformers", "peft", "accelerate", "torch", "vllm")}


def version_problems(found: Mapping[str, str | None]) -> Iterator[Problem]:
    for package, version in found.items():
        supported = caps.supported()[package]
        constraint = f"{package}{supported}"
        if version is None:
            if package not in ("peft", "vllm"):
                yield Problem(f"{package} is not installed", constraint)
            continue
        if caps.above_cap(package, version):
            yield Problem(f"{package} {version} is above the cap, so it is untested", constraint, fatal=False)
        elif not caps.within(version, supported):
            yield Problem(f"{package} {version} is older than regraft supports", constraint)
        if package != "vllm":
            yield from _unmet_requirements(package, version)


def _unmet_requirements(package: str, version: str) -> Iterator[Problem]:
    for requirement in map(Requirement, metadata.requires(package) or []):
        name, marker = canonicalize_name(requirement.name), requirement.marker
        required = not marker or marker.evaluate({"extra": ""})
        # TRL states which peft and vLLM it works with in the extras of those names.
        optional = package == "trl" and marker is not None and marker.evaluate({"extra": name})
        found = installed(name) if required or optional else None
        if found and not requirement.specifier.contains(found, prereleases=True):
            constraint = f"{name}{requirement.specifier}"
            yield Problem(f"{package} {version} needs {constraint}, not {found}", constraint, fatal=required)


def try_training(trainer: str) -> str:
    """Train a tiny random model, patched, and say how it was scored. Raises whatever stops it."""
    with _quiet():
        from regraft import trials

        run = trials.train(trials.Case(trainer, lora=bool(installed("peft")), steps=1), patched=True)
    if not (run.update.isfinite().all() and run.update.any()):
        raise ArithmeticError("the weights did not move, or are no longer finite")
    return "; ".join(run.report[trainer].notes)


def release_trials(config: Path | None) -> Iterator[tuple["Settings", "Verdict"]]:
    """For each trainer with source that no validated release has, the verdicts that a run would ask for.

    The run has this config file, or else TRL's defaults, with LoRA and without. Raises ValueError.
    """
    from regraft.features.release_trial import child, store

    with _quiet():
        regraft.patch()
        wanted = list(_settings_to_try(config))
    stored = list(zip(wanted, map(store.read, wanted), strict=True))
    missing = [settings for settings, verdict in stored if verdict is None]
    new = iter(child.run(missing) if missing else ())
    for settings, verdict in stored:
        yield settings, verdict or next(new)


def _settings_to_try(config: Path | None) -> Iterator["Settings"]:
    import trl

    from regraft.features.release_trial import settings

    stored = config_file.read(config) if config else {}
    adapters = ["LORA" if stored.get("use_peft") else None] if config else [None, "LORA"]
    for name in config_file.trainers_for(stored, config) if config else TRAINERS:
        if not (spec := TRAINERS[name]).unvalidated_optimizations():
            continue
        kind = getattr(trl, spec.config_class)
        known = {each.name for each in fields(kind) if settings.is_copied(each.name)} | {"use_vllm"}
        options = {key: value for key, value in stored.items() if key in known}
        args = kind(output_dir=tempfile.gettempdir(), use_cpu=True, bf16=False, report_to=[], **options)
        for adapter in adapters:
            if adapter is None or installed("peft"):
                yield replace(settings.of(spec, args), adapter=adapter)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(logging.NOTSET)


def installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
