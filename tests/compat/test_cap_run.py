"""`cap --run`, with real environments that uv makes from an index on loopback."""

import base64
import json
import os
import time

import pytest

from compat.commands import finish
from compat.index_server import wheel

VERSIONS = [f"1.{minor}" for minor in range(10)]
GOOD = VERSIONS[2:7]
TEST = "import helper, lib\nassert lib.answer() == 42, 'the answer is wrong'"


@pytest.fixture
def tested(project, index, monkeypatch, tmp_path):
    """Source alone cannot tell the good releases from the others."""
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
    for version in VERSIONS:
        index.publish("lib", version, {"lib/__init__.py": f"def answer(): return {42 * (version in GOOD)}"})
    index.publish("helper", "1.0", {"helper.py": ""})
    project.write({"regraft.toml": "packages.lib = {}", "test.py": TEST})
    require(project, "lib>=1.3,<=1.3")
    return project


def require(project, requirement):
    constraints = "[tool.uv]\nconstraint-dependencies = ['helper<2']"
    project.require(requirement, config=f"[dependency-groups]\ntest = ['helper']\n{constraints}")


def cap(project, *options, command="python test.py"):
    return project.run("cap", "lib", "--run", command, *options)


def outcomes(report):
    return {run["version"]: run["outcome"] for run in report["runs"]}


def test_it_bisects_to_the_first_failure_and_records_what_a_later_write_needs(tested):
    report = cap(tested).json
    assert (report["highest_safe"], report["blocked_at"]) == ("1.6", "1.7")
    assert "the answer is wrong" in report["blockers"][0]["message"]
    assert len(report["runs"]) <= 5 and "the command with 1.4 to 1.5" in report["not_checked"][0]
    recorded = json.loads((tested.folder / ".regraft/runs/lib-1.7.json").read_text())
    assert recorded.items() >= {"schema": 1, "versions": {"lib": "1.7"}, "passed": False}.items()
    assert not list(tested.cache.glob("*/run-*"))

    tested.write({"test.py": TEST + "\nassert lib"})
    stale = tested.run("cap", "lib", "--write")
    assert (stale.status, stale.json["stale"]) == (1, ["1.4", "1.5", "1.6"])
    tested.write({"test.py": TEST})
    assert tested.run("cap", "lib", "--write").json["written"] == "1.6"


def test_it_finds_a_floor_and_a_first_cap(tested):
    require(tested, "lib")
    report = cap(tested, "--floor", "--write").json
    assert (report["written_floor"], report["written"], report["blocked_at"]) == ("1.2", "1.6", "1.7")
    assert '"lib>=1.2,<=1.6"' in (tested.folder / "pyproject.toml").read_text()


def test_every_finds_a_break_that_was_mended_and_a_release_that_cannot_be_installed(tested, index):
    index.publish("lib", "1.4.1", {"lib/__init__.py": "def answer(): return 42"}, ["helper>=2"])
    assert cap(tested, "--to", "1.5").status == 0
    index.requests.clear()
    assert (cap(tested, "--to", "1.5", "--offline").status, index.requests) == (0, [])
    outcome = cap(tested, "--to", "1.5", "--every")
    assert (outcome.status, outcomes(outcome.json)) == (1, {"1.4": "passed", "1.4.1": "cannot be installed"})


def test_the_release_in_a_bots_pull_request_is_run_from_an_index_with_credentials(tested, index):
    require(tested, "lib==1.7")
    index.authorization = "Basic " + base64.b64encode(b"me:s3cret").decode()
    outcome = cap(tested, "--to", "1.7", "--index-url", index.url.replace("//", "//me:s3cret@"))
    assert (outcome.status, outcomes(outcome.json)) == (1, {"1.7": "failed"})
    assert "s3cret" not in outcome.stdout + outcome.stderr


def test_dependencies_are_todays_or_those_of_the_releases_day(tested, index):
    index.publish("helper", "1.1", {"helper.py": "raise ImportError"}, day="2025-06-01")
    today = cap(tested, "--to", "1.4")
    assert today.status == 3 and "does not pass with lib 1.3, which the project allows" in today.stderr
    assert cap(tested, "--to", "1.4", "--dated").status == 0


@pytest.mark.parametrize("command", ["python -c pass", "no-such-program"])
def test_a_command_that_never_imports_the_package_proves_nothing(tested, command):
    outcome = cap(tested, command=command)
    assert outcome.status == 2 and "never imported lib" in outcome.stderr
    assert not (tested.folder / ".regraft").exists()


def test_a_command_that_hangs_is_ended_with_all_that_it_started(tested):
    outcome = cap(tested, "--to", "1.3", "--run-timeout", 1, command="sleep 600 & echo $! > pid; wait")
    assert (outcome.status, outcomes(outcome.json)) == (1, {"1.3": "timed out"})
    state = f"/proc/{(tested.folder / 'pid').read_text().strip()}/cwd"  # gone once the process is dead
    assert any(not os.path.exists(state) or time.sleep(0.1) for _ in range(100))


def test_options_that_make_no_sense_are_refused(tested):
    assert "need --run" in tested.run("cap", "lib", "--dated").stderr
    assert "the nearest is test" in cap(tested, "--extra", "tests").stderr


BACKEND = """
import shutil

def build_editable(folder, *_, **__):
    shutil.copy(name := "app-1-py3-none-any.whl", folder)
    return name
"""


def test_the_project_is_installed_without_its_cap(tested):
    build = "version = '1'\n[build-system]\nrequires = []\nbuild-backend = 'backend'\nbackend-path = ['.']"
    tested.require("lib<=1.3", config=build)
    built = wheel("app", "1", {"app.py": "from lib import answer"}, ["lib<=1.3"])
    tested.write({"backend.py": BACKEND, "app-1-py3-none-any.whl": built, "requirements.txt": "-e ."})
    outcome = cap(tested, "--to", "1.4", "--with", "helper", command='python -c "import app, helper"')
    assert (outcome.status, outcomes(outcome.json)) == (0, {"1.4": "passed"}), outcome


def test_with_nothing_newer_the_cap_itself_is_run(tested):
    require(tested, "lib<=1.9")
    report = cap(tested).json
    assert (report["highest_safe"], [result["pin"] for result in report["broken_now"]]) == (None, ["run"])


def test_a_cancelled_job_leaves_nothing_behind(tested):
    process = tested.start("cap", "lib", "--run", "echo $$ > pid; sleep 1; kill $PPID; exec sleep 600")
    assert finish(process).status == 3
    assert not os.path.exists(f"/proc/{(tested.folder / 'pid').read_text().strip()}")
    assert not list(tested.cache.glob("*/run-*"))


@pytest.mark.parametrize(
    ("command", "other"),
    [
        ("PYTHONPATH=copy python test.py", "copy/lib.py"),
        ("uv pip install -q --index-url {} lib==1.3 && python test.py", "(1.3)"),
    ],
)
def test_a_command_that_imports_another_copy_proves_nothing(tested, index, command, other, monkeypatch):
    monkeypatch.setenv("UV_PYTHON", str(tested.folder / "another environment"))
    tested.write({"copy/lib.py": "def answer(): return 42"})
    outcome = cap(tested, "--to", "1.9", command=command.format(index.url))
    assert outcome.status == 2 and other in outcome.stderr and "in place of lib 1.9" in outcome.stderr
