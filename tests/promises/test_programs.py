"""A program written against a release keeps working."""

import ast
import contextlib
import inspect
import json
from importlib import metadata

import pytest

import regraft
from promises import commands, surface
from regraft.trainers import TRAINERS


def promised(release, name):
    return json.loads((release / "answers.json").read_text())[name]


@pytest.fixture
def project(release, tmp_path):
    with commands.project_in(tmp_path, release / "project") as project:
        yield project


def gone(release):
    return sorted(
        set((release / "surface.txt").read_text().splitlines()) - set(surface.describe()) - surface.WITHDRAWN
    )


def test_no_name_flag_or_default_is_gone(release):
    assert gone(release) == []


@pytest.mark.parametrize("name", commands.HARNESS)
def test_the_harness_reads_the_stored_files_and_answers_as_it_did(release, project, name):
    found = commands.ask_harness(project, commands.HARNESS[name])
    assert commands.missing(promised(release, name), found) == []


@pytest.mark.parametrize("name", commands.RECORDED)
def test_a_recorded_result_still_counts(release, name, tmp_path):
    if not (release / name).is_dir():
        pytest.skip("this release could not record it")
    with commands.project_in(tmp_path, release / name) as project:
        found = commands.ask_harness(project, commands.RECORDED[name])
    assert "exit 0" in found and commands.missing(promised(release, name), found) == []


def test_the_pytest_plugin_gives_the_same_tests(release, project):
    assert commands.missing(promised(release, "pytest"), commands.ask_plugin(project)) == []


@pytest.mark.parametrize(
    "name", [*commands.TOOLS, *(pytest.param(name, marks=pytest.mark.slow) for name in commands.BENCH)]
)
def test_the_tools_json_keeps_its_keys(release, name, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with contextlib.chdir(release):
        found = commands.ask_tool((commands.TOOLS | commands.BENCH)[name])
    assert commands.missing(promised(release, name), found) == []


def test_the_entry_points_load():
    points = {point.group: point for point in metadata.distribution("regraft").entry_points}
    assert {
        (points[group].name, bool(points[group].load())) for group in ("console_scripts", "pytest11")
    } == {("regraft", True)}


def test_a_type_checker_sees_every_trainer_and_config():
    tree = ast.parse(inspect.getsource(regraft))
    [block] = (
        node for node in tree.body if isinstance(node, ast.If) and "TYPE_CHECKING" in ast.dump(node.test)
    )
    exported = {alias.asname for statement in block.body for alias in statement.names}
    assert exported == {
        name for spec in TRAINERS.values() for name in (spec.trainer_class, spec.config_class)
    }
