"""Upstream branches as columns, from a local repository."""

import subprocess

import pytest

from compat import upstream

PIN = "[[tool.regraft.pins]]\nname = 'pin'\nsymbol = 'lib.lost'\n"


def commit(folder, branch):
    identity = ["-c", "user.name=t", "-c", "user.email=t@example.invalid"]
    for words in (
        ["init", "-q"],
        ["checkout", "-qb", branch],
        ["add", "."],
        [*identity, "commit", "-qm", "m"],
    ):
        subprocess.run(["git", *words], cwd=folder, check=True)


@pytest.fixture
def listing(project, index):
    index.publish("lib", "1.0", {"lib/__init__.py": upstream.OLD})
    project.write({"../lib/lib/__init__.py": upstream.OLD, "../lib/VERSION": "1.0"})
    commit("../lib", "release/v1")
    project.write({"../lib/lib/__init__.py": upstream.NEW, "../lib/VERSION": "1.1.dev0"})
    commit("../lib", "main")

    def configure(*refs, requirement="lib<=1.0"):
        places = [f"git+../lib@{ref}" for ref in refs]
        project.require(requirement, config=f"[tool.regraft.packages.lib]\nupcoming = {places}\n{PIN}")
        return project

    return configure


def test_branches_are_columns_beside_the_releases(listing, monkeypatch):
    project = listing("main", "release/v1")
    plain = project.run("check")
    assert plain.statuses("pin") == {"1.0": "ok"} and "upcoming branches" in plain.json["not_checked"]
    project.write({"inner/file.txt": ""})
    monkeypatch.chdir("inner")
    outcome = project.run("check", "--upcoming")
    assert outcome.statuses("pin") == {"1.0": "ok", "1.0+release.v1": "ok", "1.1.dev0+main": "broken"}
    assert outcome.status == 0 and "upcoming branches" not in outcome.json["not_checked"]
    assert project.run("check", "--upcoming", "--strict").status == 1
    assert "pin: lib 1.1.dev0+main (above the cap)" in project.run("check", "--upcoming", form="table").stdout


def test_a_branch_that_the_range_would_allow_is_an_error(listing):
    assert listing("main", requirement="lib<2").run("check", "--upcoming").status == 1


def test_a_branch_is_read_again_when_it_moves(listing):
    project = listing("main")
    assert project.run("check", "--upcoming", "--strict").status == 1
    project.write({"../lib/lib/__init__.py": upstream.OLD})
    commit("../lib", "mended")
    subprocess.run(["git", "branch", "-qf", "main"], cwd="../lib", check=True)
    assert project.run("check", "--upcoming", "--strict").status == 0


def test_a_branch_that_cannot_be_fetched_is_unknown_and_the_rest_is_checked(listing):
    outcome = listing("nowhere", "release/v1").run("check", "--upcoming")
    assert outcome.status == 3 and outcome.statuses("pin") == {"1.0": "ok", "1.0+release.v1": "ok"}
    assert "nowhere" in outcome.with_status("unknown")[0]["message"]


def test_upcoming_needs_a_list_of_branches(listing):
    project = listing()
    assert "no branch of lib is listed" in project.run("check", "--upcoming").stderr
    project.require("lib", config=f"[tool.regraft.packages.lib]\nupcoming = ['main']\n{PIN}")
    outcome = project.run("check")
    assert outcome.status == 2 and "git+URL@REF" in outcome.stderr
