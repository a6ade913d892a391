"""Run trials in a process of their own, on the CPU, so that they touch nothing of the user's run."""

import dataclasses
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from regraft.features.release_trial import store
from regraft.features.release_trial.settings import Settings
from regraft.trainers import TRAINERS
from regraft.trainers.shared.verdict import Verdict

TIME_LIMIT = 300  # seconds for each trial. A first import from a network drive can take minutes

# No launcher's variables, with which the child would try to join the ranks, and no credentials.
_INHERITED = re.compile(
    r"PATH|HOME|USER.*|LOGNAME|LANG|LC_.*|SYSTEMROOT|.*APPDATA|(LD|DYLD|CONDA)_.*|CUDA_HOME|REGRAFT_DISABLE"
    r"|PYTHON(HOME|USERBASE|NOUSERSITE|PYCACHEPREFIX|DONTWRITEBYTECODE|UTF8)"
)
_VARIABLES = {
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TRITON_INTERPRET": "1",  # a release's own head may be a Triton kernel
}


def run(trials: Sequence[Settings]) -> list[Verdict]:
    """A verdict for each, which is also stored. A trial that does not finish keeps nothing, for this run."""
    try:
        with tempfile.TemporaryDirectory(prefix="regraft-trial-", ignore_cleanup_errors=True) as folder:
            failure = _run_in(Path(folder), trials)
            results = [Path(folder, f"{number}.json") for number in range(len(trials))]
            found = [store.parse(file.read_bytes()) if file.is_file() else None for file in results]
    except (OSError, ValueError) as error:
        failure, found = f"the trial could not be run ({error})", [None] * len(trials)
    for settings, verdict in zip(trials, found, strict=True):
        if verdict:
            store.write(settings, verdict)
    return [verdict or nothing_kept(each, failure) for each, verdict in zip(trials, found, strict=True)]


def nothing_kept(settings: Settings, reason: str) -> Verdict:
    return Verdict(off={each.name: reason for each in TRAINERS[settings.trainer].unvalidated_optimizations()})


def _run_in(folder: Path, trials: Sequence[Settings]) -> str:
    """Returns the reason for any result that is missing."""
    variables = {name: value for name, value in os.environ.items() if _INHERITED.fullmatch(name)}
    variables |= _VARIABLES | dict.fromkeys(("TMPDIR", "TEMP", "HF_HOME"), str(folder))
    variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))  # the very TRL that runs here
    limit = TIME_LIMIT * len(trials)
    try:
        done = subprocess.run(
            [sys.executable, "-m", "regraft.trials.release"],
            input=json.dumps([dataclasses.asdict(each) for each in trials]),
            cwd=folder,
            env=variables,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=limit,
        )
    except subprocess.TimeoutExpired:
        return f"the trial did not end within {limit} seconds"
    last_line = done.stderr.strip().rpartition("\n")[2][:200] if done.returncode > 0 else ""
    return f"the trial crashed ({last_line or f'exit status {done.returncode}'})"
