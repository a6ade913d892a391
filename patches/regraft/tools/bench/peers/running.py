"""Start a peer's process, and stop it when its time is up. Peers patch libraries in ways that last."""

import contextlib
import importlib.util
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from regraft.tools.bench.budget import SPENT, UNLIMITED, Budget
from regraft.tools.bench.peers import training
from regraft.trials import Case, gpu

_PACKAGES = {"unsloth": "unsloth", "liger": "liger_kernel", "vllm": "vllm"}
_LEAST_SECONDS = 30  # imports and a warm-up take that long
_MOST_SECONDS = 180  # of a budget, so that one slow compiler leaves the others some


def names(case: Case) -> list[str]:
    return [
        "unsloth",
        "liger",
        *(("vllm", "compiled", "continuous-batching") if case.trainer == "grpo" else ()),
    ]


def measure(name: str, case: Case, budget: Budget) -> dict[str, Any]:
    """Its `status` is "measured", with figures, or "absent", "failed" or "left out", with a `reason`."""
    if name in _PACKAGES and not importlib.util.find_spec(_PACKAGES[name]):
        return {"status": "absent", "reason": f"{_PACKAGES[name]} is not installed"}
    if name == "continuous-batching" and not training.batching_switch():
        return {"status": "absent", "reason": "this release of TRL has no continuous batching"}
    if budget.left() < _LEAST_SECONDS:
        return {"status": "left out", "reason": SPENT}
    seconds = None if budget == UNLIMITED else min(budget.left(), _MOST_SECONDS)
    gpu.release_memory()
    with tempfile.TemporaryDirectory(prefix="regraft-bench-") as folder:
        try:
            return _in_process(name, case, Path(folder), seconds)
        except subprocess.TimeoutExpired:
            return {"status": "left out", "reason": f"stopped after {seconds:.0f} s; name the workload"}


def _in_process(name: str, case: Case, folder: Path, seconds: float | None) -> dict[str, Any]:
    (folder / training.REQUEST).write_bytes(pickle.dumps((name, case)))
    code = f"from {training.__name__} import main; main()"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    if name == "unsloth":  # it must be imported before what it patches, and brings its own repairs
        code = f"import unsloth; {code}"
        environment |= {"REGRAFT_DISABLE": "all", "UNSLOTH_DISABLE_STATISTICS": "1"}
    with (folder / "log").open("wb") as log:
        process = subprocess.Popen(  # in the folder, because Unsloth writes a cache where it runs
            [sys.executable, "-c", code], cwd=folder, env=environment, stdout=log, stderr=log, process_group=0
        )
        try:
            process.wait(seconds)
        finally:
            _stop(process)
    if (folder / training.ANSWER).is_file():
        return json.loads((folder / training.ANSWER).read_text())
    last_words = (folder / "log").read_text(errors="replace").strip().splitlines()[-1:]
    reason = ": ".join([f"its process ended with status {process.returncode}", *last_words])
    return {"status": "failed", "reason": reason}


def _stop(process: "subprocess.Popen[bytes]") -> None:
    """With the compiler's workers, which would colour the next timing."""
    if sys.platform != "win32":
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.wait()
