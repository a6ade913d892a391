"""Verdicts on disk. One that is missing or damaged, or cannot be written, only means another trial."""

import contextlib
import dataclasses
import hashlib
import importlib.util
import json
import os
from functools import cache
from importlib import metadata
from pathlib import Path

import platformdirs

from regraft.core import files
from regraft.features.release_trial.settings import Settings
from regraft.trainers.shared.verdict import Verdict

SCHEMA = 1


def read(settings: Settings) -> Verdict | None:
    try:
        return parse(_path(settings).read_bytes())
    except (OSError, ValueError):
        return None


def write(settings: Settings, verdict: Verdict) -> None:
    with contextlib.suppress(OSError), files.replacing(_path(settings)) as file:
        file.write(serialised(verdict).encode())


def serialised(verdict: Verdict) -> str:
    return json.dumps({"schema": SCHEMA, "kept": verdict.kept, "off": verdict.off})


def parse(text: str | bytes) -> Verdict:
    """Raises ValueError."""
    match json.loads(text):
        case {"schema": schema, "kept": list(kept), "off": dict(off)} if schema == SCHEMA:
            if all(isinstance(word, str) for word in (*kept, *off.values())):
                return Verdict(kept, off)
    raise ValueError("this is not a verdict of the release trial")


def _path(settings: Settings) -> Path:
    key = json.dumps([dataclasses.asdict(settings), _environment(), os.environ.get("REGRAFT_DISABLE", "")])
    folder = Path(os.environ.get("REGRAFT_CACHE_DIR") or platformdirs.user_cache_path("regraft"))
    return folder / "release-trials" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"


@cache
def _environment() -> list[str]:
    """A checkout of TRL or of regraft can change while its version number stays."""
    found = [_source_digest(package) for package in ("trl", "regraft")]
    for package in ("trl", "transformers", "accelerate", "torch", "peft"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            found.append(f"{package} {metadata.version(package)}")
    return found


def _source_digest(package: str) -> str:
    digest, spec = hashlib.sha256(), importlib.util.find_spec(package)
    for folder in (spec and spec.submodule_search_locations) or ():
        for file in sorted(filter(Path.is_file, Path(folder).rglob("*.py"))):
            digest.update(file.read_bytes())
    return digest.hexdigest()
