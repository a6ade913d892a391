"""The steps of the action and of the example workflow, run by bash as a runner would."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from compat import upstream

ROOT = Path(__file__).parents[2]
ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
JOBS = yaml.safe_load((ROOT / "examples/workflows/upstream.yml").read_text())["jobs"]


def program(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def run_step(step, **variables):
    assert step["env"].keys() <= variables.keys()
    command = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]]
    given = {name: str(value) for name, value in variables.items()}
    return subprocess.run(command, env=os.environ | given, capture_output=True, text=True)


@pytest.fixture
def action(project, index, tmp_path):
    upstream.publish(index)
    project.write({"app.py": "from lib import lost"})
    program(tmp_path / "regraft/bin/regraft", f'exec {shlex.quote(sys.executable)} -m regraft_compat "$@"')

    def run(given):
        inputs = {name: each["default"] for name, each in ACTION["inputs"].items()} | given
        (tmp_path / "outputs").write_text("")
        done = run_step(
            ACTION["runs"]["steps"][-1],
            ARGUMENTS=f"{inputs['arguments']}\n--index-url {index.url}",
            FAIL=inputs["fail"],
            REGRAFT_CACHE_DIR=project.cache,
            RUNNER_TEMP=tmp_path,
            GITHUB_OUTPUT=tmp_path / "outputs",
            GITHUB_STEP_SUMMARY=tmp_path / "summary",
        )
        return done, dict(line.split("=", 1) for line in (tmp_path / "outputs").read_text().splitlines())

    return run


def test_a_pull_request_that_raises_the_cap_past_a_break_fails(project, action, tmp_path):
    project.require("lib<=2.0", config=upstream.TRACKED)
    done, outputs = action(JOBS["verdict"]["steps"][-1].get("with", {}))
    assert done.returncode == 1 and "file=app.py,line=1::lib 2.0: lib.lost" in done.stdout
    assert outputs.keys() == ACTION["outputs"].keys() and "lib.lost" in (tmp_path / "summary").read_text()


def test_the_nightly_scan_goes_on_after_a_break_and_stops_without_an_answer(project, action):
    project.require("lib<2", config=upstream.TRACKED)
    nightly = JOBS["nightly"]["steps"][1]["with"]
    done, outputs = action(nightly)
    assert (done.returncode, outputs["status"]) == (0, "1")
    project.write({"app.py": "def ("})
    assert action(nightly)[0].returncode == 3


@pytest.mark.parametrize(
    ("status", "open_issue", "expected"),
    [(1, "", ["issue create --title"]), (1, "7", ["issue edit 7"]), (0, "7", ["issue close 7"]), (0, "", [])],
)
def test_one_issue_follows_the_nightly_scan(tmp_path, status, open_issue, expected):
    program(tmp_path / "gh", f'case "$2" in list) echo {open_issue};; *) echo "$1 $2 $3";; esac')
    (tmp_path / "report").write_text("a break")
    done = run_step(
        JOBS["nightly"]["steps"][-1],
        PATH=f"{tmp_path}{os.pathsep}{os.environ['PATH']}",
        GH_TOKEN="",
        GH_REPO="",
        STATUS=status,
        REPORT=tmp_path / "report",
        RUNNER_TEMP=tmp_path,
    )
    assert (done.returncode, done.stdout.splitlines()[1:]) == (0, expected)
