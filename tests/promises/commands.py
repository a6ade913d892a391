"""The commands, run on a small project against an index on loopback."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from click.testing import CliRunner

from compat import upstream
from compat.commands import Project
from compat.index_server import IndexServer
from regraft_compat.cli import main

HARNESS = {
    "check pins": "check",
    "check matrix": "check --config matrix.toml",
    "history": "history lib.Moved",
    "scan": "scan app.py --against lib=2.0",
    "cap": "cap lib",
    "cap trained": "cap trl --write",
    "bad usage": "check --config pyproject.toml --against nosuch=1",
}
# Each reads what an earlier command recorded, in the stored folder of that name.
RECORDED = {
    "baseline": "scan app.py",
    "runs": "cap steady --write",
}
TOOLS = {
    "plan": "plan base --trainer grpo --card h100 --set use_peft=true",
    "plan too big": "plan base --trainer dpo --card 0.001",
}
BENCH = {
    "bench": "bench --model base --trainer grpo --set max_steps=2 --set max_completion_length=4",
    "bench parity": "bench parity",
}

# A program branches on these, so their values are promised as well as their keys.
_VERDICTS = {"schema", "package", "version", "pin", "status", "symbol", "present", "file", "line", "kind"}
_VERDICTS |= {"current", "highest_safe", "highest_trained", "blocked_at", "written", "verdict", "agree"}


@contextlib.contextmanager
def project_in(folder, stored):
    """The working directory is the project, with the files that a release `stored` for it."""
    index = IndexServer()
    upstream.publish(index)
    for version in ("1.17.1", "1.20.0"):
        index.publish("trl", version, {"trl/__init__.py": "class GRPOTrainer: ..."})
    for version in ("1.0", "1.1", "1.2"):
        index.publish("steady", version, {"steady.py": f"WORKS = {version != '1.2'}"})
    project = Project(folder / "app", folder / "cache", index.url)
    project.index_url = index.url
    for source in (Path(__file__).with_name("project"), stored):
        shutil.copytree(source, project.folder, dirs_exist_ok=True)
    with contextlib.closing(index), contextlib.chdir(project.folder):
        yield project


def ask_harness(project, line):
    outcome = project.spawn(*line.split())
    return sorted({f"exit {outcome.status}", *facts(outcome.json)})


def ask_plugin(project):
    variables = {"PIP_INDEX_URL": project.index_url, "REGRAFT_CACHE_DIR": str(project.cache)}
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-v", "-p", "regraft_compat.pytest_plugin", "--regraft"],
        env=os.environ | variables | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "COLUMNS": "200"},
        capture_output=True,
        text=True,
    )
    return sorted(set(re.findall(r"^\S.*?\] (?:PASSED|FAILED|XFAIL)", done.stdout, re.MULTILINE)))


def ask_tool(line):
    result = CliRunner().invoke(main, [*line.split(), "--format", "json"], catch_exceptions=False)
    return sorted({f"exit {result.exit_code}", *facts(json.loads(result.stdout))})


def facts(value, path=""):
    """Each key with its type, and the verdicts of each object."""
    if isinstance(value, dict):
        if verdicts := [f"{key}={value[key]}" for key in sorted(_VERDICTS & value.keys())]:
            yield " | ".join([path, *verdicts])
        for key, each in value.items():
            yield from facts(each, f"{path}.{key}")
    elif isinstance(value, list):
        yield f"{path} | list"
        for each in value:
            yield from facts(each, f"{path}[]")
    elif value is None:
        yield path
    else:
        yield f"{path} | {'number' if type(value) in (int, float) else type(value).__name__}"


def missing(promised, found):
    """A line is also kept by one with more parts: an object may gain keys, and a null a value."""
    kept = [set(line.split(" | ")) for line in found]
    return [line for line in promised if not any(set(line.split(" | ")) <= parts for parts in kept)]
