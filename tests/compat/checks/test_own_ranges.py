"""Files that have other ranges than their project."""

import json

import pytest

from compat import upstream

USE = "from lib import lost\n"  # it is gone in 2.0
SCRIPT = "# /// script\n# dependencies = [\n#   '%s',\n# ]\n# ///\n" + USE


def notebook(install):
    return json.dumps({"cells": [{"cell_type": "code", "source": text} for text in (install, USE)]})


@pytest.fixture(autouse=True)
def _published(project, index):
    upstream.publish(index)
    project.write({"regraft.toml": "packages.lib = {}"})


@pytest.mark.parametrize(
    ("outer", "files", "checked"),
    [
        ("lib==1.0", {"a/requirements.txt": "lib==2.0", "a/b/c.py": USE}, "1.0 2.0"),
        ("other", {"a/requirements.txt": "lib==1.1", "a/b/c.py": USE}, "1.1"),
        ("lib==1.0", {"a/requirements.txt": "lib", "a/c.py": USE}, "1.0"),
        ("lib==1.0", {"a/pyproject.toml": "[", "a/c.py": USE}, "1.0"),
        ("lib==1.0", {"a.py": SCRIPT % "lib[x]>=2"}, "2.0"),
        ("lib==1.0", {"a.py": ("\ufeff" + SCRIPT % "lib>=2").replace("\n", "\r\n").encode()}, "2.0"),
        ("lib==1.0", {"a.py": SCRIPT % "lib"}, "1.0"),
        ("lib==1.0", {"a.py": SCRIPT % "'"}, "1.0"),
        ("lib", {"a.ipynb": notebook("%pip install lib==1.1+cu128")}, "1.1"),
        ("lib==1.0", {"a.ipynb": notebook("%pip install lib===x")}, "1.0"),
        (
            "lib",
            {"a.ipynb": notebook("if new:\n !pip install lib==2.0\nelse:\n !pip install lib==1.0")},
            "1.0 2.0",
        ),
    ],
)
def test_the_releases_that_a_file_is_checked_with(project, outer, files, checked):
    project.require(outer)
    project.write(files)
    outcome = project.run("scan", ".")
    assert (outcome.json["releases"], outcome.status) == ({"lib": checked.split()}, "2.0" in checked)


def test_newer_reaches_an_inner_project_but_not_a_pinned_script(project):
    project.write({"a/requirements.txt": "lib==1.1", "a/b.py": USE, "c.py": SCRIPT % "lib==1.0"})
    assert [finding["file"] for finding in project.run("scan", ".", "--newer").json["findings"]] == ["a/b.py"]


@pytest.mark.parametrize(("installed", "status"), [("lib>=1.0", 1), ("lib>=1,<3", 1), ("lib<2", 0)])
def test_a_new_release_reaches_a_notebook_whose_range_admits_it(project, installed, status):
    project.require("lib<2")
    project.write({"a.ipynb": notebook(f"%pip install '{installed}'"), "b.py": "from lib import Trainer"})
    assert project.run("cap", "lib", "--to", "2.0").status == status
    assert project.run("scan", ".", "--against", "lib=2.0").status == status


def test_an_extra_without_a_range_allows_every_release(project):
    project.require(config="[project.optional-dependencies]\nold = ['lib<2']\nnew = ['lib']")
    project.write({"a.py": USE})
    assert project.run("scan", ".").status == 1
