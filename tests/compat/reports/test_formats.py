import json
import re

import pytest

from compat import upstream


@pytest.fixture(autouse=True)
def _published(project, index):
    upstream.publish(index)
    project.require("lib", config=upstream.TRACKED)


def placed(sarif):
    [run] = json.loads(sarif)["runs"]
    for result in run["results"]:
        place = result["locations"][0]["physicalLocation"]
        yield result["level"], place["artifactLocation"]["uri"], place["region"]["startLine"]


@pytest.mark.parametrize("command", [("scan", "."), ("check",)])
def test_sarif_points_into_the_repository(project, command):
    (project.folder.parent / ".git").mkdir()
    project.write({"my code.py": "import lib\nlib.lost"})
    outcome = project.run(*command, form="sarif")
    assert (outcome.status, list(placed(outcome.stdout))) == (1, [("error", "app/my%20code.py", 2)])


def test_a_cell_is_shown_at_the_line_that_stores_it(project):
    cells = [
        {"cell_type": "markdown", "source": []},
        {"cell_type": "code", "source": ["import lib\n", "lib.lost"]},
    ]
    stored = json.dumps({"cells": cells}, indent=1)
    project.write({"run.ipynb": stored})
    [(_, _, line)] = placed(project.run("scan", ".", form="sarif").stdout)
    assert stored.splitlines()[line - 1].strip() == '"lib.lost"'


def test_sarif_of_a_scan_that_missed_a_file_is_no_success(project):
    project.write({"bad.py": "def ("})
    [run] = json.loads(project.run("scan", ".", form="sarif").stdout)["runs"]
    assert run["invocations"][0]["executionSuccessful"] is False


def test_an_annotation_is_one_line_whatever_the_file_is_called(project):
    project.write({"a,b%\n::error::.py": "from lib import lost, Aging"})
    error, warning, summary = project.run("scan", ".", form="github").stdout.splitlines()
    assert error.startswith(
        "::error title=regraft%3A removed,file=a%2Cb%25%0A%3A%3Aerror%3A%3A.py,line=1::lib 2.0: lib.lost does"
    )
    assert warning.startswith("::warning ") and "\x1b" not in warning
    assert summary.startswith("::notice ") and "1 error, 1 warning" in summary


def test_one_run_writes_several_reports(project):
    project.write({"code.py": "from lib import lost"})
    outcome = project.run("scan", ".", "--report", "sarif", "out.sarif", "--report", "table", "out.txt")
    assert outcome.json["findings"][0]["symbol"] == "lib.lost"
    assert list(placed((project.folder / "out.sarif").read_text())) == [("error", "code.py", 1)]
    assert "\x1b" not in (project.folder / "out.txt").read_text()
    refused = project.run("scan", ".", "--report", "sarif", "code.py/out.sarif")
    assert refused.status == 3 and "cannot write code.py/out.sarif" in refused.stderr


def test_the_grid_names_the_releases_under_each_break(project):
    project.write({"code.py": "import lib\nlib.fresh\nlib.pad(1)"})
    lines = project.run("scan", ".", "--verbose", form="table").stdout.splitlines()
    assert lines[4:8] == [
        "  removed   XX.",
        "            ^ 1.0 to 1.1",
        "  required  ..X",
        "              ^ 2.0",
    ]


@pytest.mark.parametrize("form", ["table", "markdown", "github"])
def test_no_text_commands_a_ci_runner(project, form):
    project.write({"a\n::stop-commands::x.py": "from lib import lost", "b\n ::error::##[error].py": "("})
    outcome = project.run("scan", ".", form=form)
    printed = outcome.stdout + outcome.stderr
    assert "stop-commands" in printed
    assert not re.search(r"(?m)^\s*::(stop-commands|error::)|##\[", printed)
