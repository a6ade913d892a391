"""The verdict comes first, each cause once, and the next command last."""

import re
from xml.etree import ElementTree

import pytest

NAMES = [f"name{number}" for number in range(40)]


@pytest.fixture(autouse=True)
def _published(project, index):
    """1.1 loses `first`, 1.2 changes `make`, and 2.0 loses a module and many names."""
    for place, version in enumerate(("1.0", "1.1", "1.2", "2.0")):
        names = ["kept", *["first"] * (place < 1), *NAMES * (place < 3)]
        source = f"{' = '.join(names)} = 1\nclass T:\n def a(self): self.b()\n def b(self): return {place}\n"
        files = {"lib/__init__.py": source + ("def make(): ..." if place > 1 else "def make(size=1): ...")}
        index.publish("lib", version, files | ({"lib/part.py": "a = b = 1"} if place < 3 else {}))
    project.write({"regraft.toml": "packages.lib = {}"})


def table(project, line):
    return project.run(*line.split(), form="table").stdout.splitlines()


@pytest.mark.parametrize("command", ["scan .", "check", "cap lib --to 2.0"])
def test_many_problems_fit_a_screen_and_verbose_has_them_all(project, command):
    project.require("lib==1.0" if "cap" in command else "lib>=1.0")
    project.write({f"{name}.py": f"from lib import {name}\nfrom lib.part import a, b" for name in NAMES})
    brief, full = table(project, command), "\n".join(table(project, f"{command} --verbose"))
    assert len(brief) <= 60 and "41 " in brief[0] and brief[-1].startswith("Next: regraft ")
    assert [line for line in brief if "40 places" in line] == ["error (removed) lib 2.0, in 40 places"]
    assert "    at name0.py:2, name1.py:2, name10.py:2 and 37 more" in brief
    assert any(re.fullmatch(r"Not shown: \d+ errors\.", line) for line in brief)
    assert all(f"at {name}.py:{line}" in full for name in NAMES for line in (1, 2))


def test_a_diff_is_behind_verbose_and_in_the_html(project):
    project.require("lib==1.0")
    project.write({"code.py": "import lib\nclass Mine(lib.T):\n def b(self): ..."})
    assert "return 3" not in "".join(table(project, "cap lib"))
    assert "return 3" in "".join(table(project, "cap lib --verbose"))
    assert "return 3" in project.run("cap", "lib", form="html").stdout


@pytest.mark.parametrize("requirement", ["lib==1.1", "lib>=1.1"])
def test_an_old_error_is_counted_apart_and_blocks_nothing(project, requirement):
    project.require(requirement)
    project.write({"old.py": "from lib import first", "new.py": "from lib import name0"})
    report = project.run("cap", "lib").json
    assert (report["highest_safe"], report["blocked_at"]) == ("1.2", "2.0")
    assert [[each["places"] for each in report[key]] for key in ("broken_now", "blockers")] == [
        [["old.py:1"]],
        [["new.py:1"]],
    ]
    assert table(project, "cap lib")[0].endswith("2.0 is blocked, by 1 problem; 1 old error not counted.")


def test_to_lists_all_that_breaks_by_then(project):
    project.require("lib==1.0")
    project.write({"code.py": "from lib import first, make, name0\nmake(size=2)"})
    found = {"blockers": ["1.1"], "later": ["1.2", "2.0"]}
    report = project.run("cap", "lib").json
    assert {key: [each["version"] for each in report[key]] for key in found} == found
    asked = project.run("cap", "lib", "--to", "1.2")
    assert (asked.status, [each["version"] for each in asked.json["blockers"]]) == (1, ["1.1", "1.2"])


def test_where_source_cannot_decide_it_offers_run(project):
    project.require("lib==1.0")
    project.write({"code.py": "import lib\nif odd(lib.__version__):\n    lib.first"})
    lines = table(project, "cap lib")
    assert "source alone cannot decide 1.1" in lines[0] and "--to 1.1 --run" in lines[-1]


KNOWN = "packages.lib = {}\nknown = [{pin = 'uses:lib.kept', versions = '', reason = 'old'}]"


@pytest.mark.parametrize(
    ("files", "line", "status"),
    [
        ({"regraft.toml": KNOWN}, "scan .", 1),
        ({"a.py": "import lib  # regraft: ignore idle"}, "scan .", 0),
        ({"a.py": "import lib  # regraft: ignore idle"}, "scan . --strict", 1),
        ({"a.py": "import lib\nif odd(lib.__version__): lib.first"}, "scan . --against lib=1.1", 0),
        ({"a.py": "import lib\nif odd(lib.__version__): lib.first"}, "scan . --against lib=1.1 --strict", 3),
        ({"a.py": "from lib import first"}, "check", 0),
        ({"a.py": "from lib import first"}, "check --strict", 1),
        ({"a.py": "def ("}, "check", 3),
    ],
)
def test_junit_fails_exactly_when_the_command_does(project, files, line, status):
    project.require("lib==1.0")
    project.write({"code.py": "from lib import kept"} | files)
    outcome = project.run(*line.split(), form="junit")
    counts = ElementTree.fromstring(outcome.stdout).attrib
    assert (outcome.status, (counts["failures"], counts["errors"]) != ("0", "0")) == (status, bool(status))


def test_a_release_that_hides_old_errors_behind_a_new_one_is_not_the_first_cap(project):
    project.require("lib")
    project.write({"code.py": "from lib import name0\nfrom lib.part import a, never, nor", "b.py": ""})
    assert project.run("cap", "lib").json["highest_safe"] == "1.2"


def test_an_old_error_does_not_hide_a_file_that_cannot_be_read(project):
    project.require("lib==2.0")
    project.write({"code.py": "from lib import first", "bad.py": "def ("})
    assert project.run("cap", "lib").status == 3


@pytest.mark.parametrize("command", ["scan .", "check", "cap lib"])
def test_files_that_cannot_be_read_are_one_entry_after_the_errors(project, command):
    project.require("lib==1.0" if "cap" in command else "lib>=1.0")
    project.write({f"{name}.py": "def (" for name in NAMES} | {"code.py": "from lib import first"})
    text = "\n".join(table(project, command))
    assert text.count("cannot be parsed") == 1 and text.index("lib.first") < text.index("and 39 more that")
