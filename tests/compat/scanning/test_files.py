import json
import sys

import pytest

from compat import upstream


@pytest.fixture(autouse=True)
def _published(project, index):
    upstream.publish(index)
    project.require("lib>=1.1", config=upstream.TRACKED)


def notebook(*sources, language="python"):
    cells = [{"cell_type": "code", "source": source} for source in sources]
    return json.dumps({"metadata": {"kernelspec": {"language": language}}, "cells": cells})


@pytest.mark.parametrize(
    "cell",
    [
        "%pip install -q lib==1.0 other",
        "%%capture\nif True:\n    !pip install --no-deps \\\n 'lib[all]<1.1'",
        "!uv pip install lib>=1.0,<1.1",
        "%%bash\npython -m pip install lib~=1.0.0",
    ],
)
def test_a_notebook_is_checked_with_what_it_installs(project, cell):
    project.write(
        {"n.ipynb": notebook(cell, "import lib\nlib.lost, lib.fresh"), "a.py": "from lib import fresh"}
    )
    findings = project.run("scan", ".").json["findings"]
    assert [(f["file"], f["symbol"], f["versions"]) for f in findings] == [
        ("a.py", "lib.fresh", ["1.1"]),
        ("n.ipynb", "lib.fresh", ["1.0"]),
    ]
    assert project.run("check").statuses("uses:lib.lost") == {}
    assert project.run("scan", "n.ipynb", "--against", "lib=2.0").json["findings"][0]["symbol"] == "lib.lost"
    whole = project.run("scan", ".", "--against", "lib=2.0")
    assert whole.status == 0 and "n.ipynb installs lib" in whole.json["skipped"][0]


@pytest.mark.parametrize(
    "files",
    [
        {"n.ipynb": notebook("from lib import lost", language="Python3")},
        {"n.ipynb": notebook("%%writefile train.py\nfrom lib import lost")},
        {"train": "#!/usr/bin/env python\nfrom lib import lost"},
    ],
)
def test_python_is_read_wherever_it_is(project, files):
    project.write(files)
    assert project.run("scan", ".").status == 1


def test_only_files_that_were_read_are_counted_and_the_summary_names_the_rest(project, tmp_path):
    project.require("lib<2", config=upstream.TRACKED)
    files = {"r.ipynb": notebook("x <- 1", language="R"), "half.ipynb": notebook("x = 1", "def (")}
    project.write(files | {"a.py": "import lib", "b.py": "def (", "ci.yml": "a: 1"})
    (project.folder / "elsewhere").symlink_to(tmp_path / "cache", target_is_directory=True)
    (tmp_path / "cache").mkdir()
    verdict, *_, unchecked, _ = project.run("scan", ".", form="table").stdout.splitlines()
    assert verdict == "Undetermined: 0 errors, 0 warnings. 1 file read, 1 upstream name (lib 1.0 to 1.1)."
    assert unchecked == (
        "Not checked: 2 files or "
        "releases that could not be read; 3 files or commands skipped; lib 2.0, above the cap; "
        "behaviour at run time."
    )


@pytest.mark.parametrize("name", ["a.toml", "a.yaml", "r.ipynb", "odd.ipynb"])
def test_a_named_file_that_cannot_be_checked_does_not_pass(project, name):
    project.write({"a.toml": "a = 1", "a.yaml": "a: 1", "r.ipynb": notebook("x", language="R")})
    project.write({"odd.ipynb": notebook("from lib import lost").replace('"code"', '"Code"')})
    outcome = project.run("scan", name)
    assert (outcome.status, outcome.json["files"]) == (3, 0)


def test_newer_adds_the_releases_above_the_cap(project):
    project.require("lib<2", config=upstream.TRACKED)
    project.write({"a.py": "from lib import lost"})
    assert [project.run("scan", ".", *flags).status for flags in ((), ("--newer",))] == [0, 1]


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="this Python reads it")
@pytest.mark.parametrize("source", ["type Pair = tuple", "def f[T](x: T): ...", 'f"{x["a"]}"'])
def test_newer_syntax_is_called_so(project, source):
    project.write({"a.py": source})
    assert (
        "syntax of Python 3.12, and regraft runs on Python 3.11" in project.run("scan", ".").json["errors"][0]
    )


def test_what_is_undecided_in_the_range_is_undecided_against_one_release(project, index):
    source = "class Trainer:\n def __getattr__(self, name): ..."
    index.publish("lib", "3.0", {"lib/__init__.py": source})
    project.write({"a.py": "import lib\ndef f(trainer: lib.Trainer):\n trainer.model, trainer.own"})
    for flags in ((), ("--against", "lib=3.0")):
        outcome = project.run("scan", ".", "--strict", *flags)
        undecided = [(f["symbol"], f["versions"]) for f in outcome.json["undecided"]]
        assert (outcome.status, undecided) == (3, [("lib.Trainer.model", ["3.0"])])
