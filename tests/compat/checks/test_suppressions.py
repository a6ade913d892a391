import json

import pytest

from compat import upstream


@pytest.fixture(autouse=True)
def _published(project, index):
    upstream.publish(index)
    project.require("lib", config=upstream.TRACKED)


def kinds(outcome):
    return [(finding["kind"], finding["line"]) for finding in outcome.json["findings"]]


@pytest.mark.parametrize(
    "source",
    [
        "lib.lost  # regraft: ignore only on old hosts",
        "lib.lost  # noqa # regraft:ignore[removed]: only on old hosts",
        "# regraft: ignore[lost, lib>=2,<3] only on old hosts\n# and more\nlib.lost",
    ],
)
def test_a_comment_with_a_reason_suppresses_in_scan_and_in_check(project, source):
    project.write({"a.py": f"import lib\n{source}"})
    outcome = project.run("scan", ".", "--strict")
    assert (outcome.status, [f["reason"] for f in outcome.json["suppressed"]]) == (0, ["only on old hosts"])
    assert project.run("check").statuses("uses:lib.lost")["2.0"] == "expected"
    project.write({"b.py": "import lib\nlib.lost"})
    assert project.run("check").status == 1


@pytest.mark.parametrize(
    ("comment", "problem"),
    [
        ("# regraft: ignore", "gives no reason"),
        ("# regraft: ignore[keyword] why", "suppresses nothing"),
        ("# regraft: ignore[lib<2] why", "suppresses nothing"),
        ("# regraft: ignore[lib=2] why", "no kind, name or range"),
    ],
)
def test_a_comment_that_does_not_fit_is_reported_with_the_finding(project, comment, problem):
    project.write({"a.py": f"import lib\nlib.lost  {comment}"})
    outcome = project.run("scan", ".")
    assert (
        kinds(outcome) == [("ignore", 2), ("removed", 2)]
        and problem in outcome.json["findings"][0]["message"]
    )


def test_a_comment_is_idle_only_where_its_releases_were_checked(project):
    source = "import lib\nlib.pad  # regraft: ignore why\nlib.lost  # regraft: ignore[lib>=2] why\n"
    project.require("lib<2", config=upstream.TRACKED)
    project.write({"a.py": source + "text = '# regraft: ignore no comment'"})
    assert kinds(project.run("scan", ".")) == kinds(project.run("scan", ".", "--newer")) == [("ignore", 2)]
    assert kinds(project.run("scan", ".", "--against", "lib=1.0")) == []


def test_a_baseline_accepts_what_was_there_and_nothing_new(project):
    project.write({"a.py": "import lib\nlib.lost", "b.py": "from lib import Moved"})
    assert project.run("scan", ".", "--write-baseline").status == 0
    project.write({"a.py": "import lib\n\nlib.lost"})
    assert project.run("scan", ".", "--strict").status == 0
    project.write({"a.py": "import lib\nlib.lost\nlib.lost"})
    assert kinds(project.run("scan", ".")) == [("removed", 2), ("removed", 3)]
    project.write({"a.py": "import lib"})
    assert kinds(project.run("scan", ".")) == [("baseline", 1)]
    assert kinds(project.run("scan", "b.py")) == []
    project.run("scan", "a.py", "--write-baseline")
    assert json.loads((project.folder / "regraft-baseline.json").read_text()) == {
        "schema": 1,
        "findings": [
            {
                "file": "b.py",
                "symbol": "lib.Moved",
                "kind": "moved",
                "package": "lib",
                "versions": ">=2.0",
                "count": 1,
            }
        ],
    }


def test_a_baseline_is_not_rewritten_from_half_a_scan(project):
    project.write({"a.py": "from lib import lost"})
    project.run("scan", ".", "--write-baseline")
    before = (project.folder / "regraft-baseline.json").read_bytes()
    project.write({"a.py": "def ("})
    assert project.run("scan", ".", "--write-baseline").status == 3
    assert (project.folder / "regraft-baseline.json").read_bytes() == before


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"schema": 2}', "needs a newer regraft"),
        ("<<<", "not valid JSON"),
        ('{"schema": 1, "findings": [{}]}', "missing"),
    ],
)
def test_a_bad_baseline_is_refused(project, content, cause):
    project.write({"a.py": "import lib", "regraft-baseline.json": content})
    outcome = project.run("scan", ".")
    assert outcome.status == 2 and cause in outcome.json["error"]


def known(pin, versions):
    return f"[[known]]\npin = '{pin}'\nversions = '{versions}'\nreason = 'accepted'\n"


def test_one_known_break_serves_scan_and_check(project):
    project.write({"a.py": "import lib\nlib.Config(beta=1, length=2)"})
    [finding] = project.run("scan", ".").json["findings"]
    project.write({"regraft.toml": known(finding["pin"], ">=2")})
    assert [project.run(*command).status for command in (("scan", "."), ("check",))] == [0, 0]
    project.run("scan", ".", "--write-pins")
    assert project.run("check").with_status("broken") == []


@pytest.mark.parametrize(
    ("pin", "problem"),
    [("uses:lib.lost", "does not happen in 1.1"), ("uses:lib.gone", "nothing that the code uses")],
)
def test_a_known_break_that_does_not_happen_is_an_error(project, pin, problem):
    project.write({"a.py": "from lib import lost", "regraft.toml": known(pin, ">=1.1")})
    outcome = project.run("scan", ".")
    last = outcome.json["findings"][-1]
    assert (outcome.status, last["file"], last["line"]) == (1, "regraft.toml", 2) and problem in last[
        "message"
    ]


def test_an_unclosed_bracket_does_not_widen_a_comment(project):
    project.write({"code.py": "from lib import lost  # regraft: ignore[lib<2 the old image"})
    outcome = project.run("scan", "code.py")
    assert outcome.status == 1 and "its bracket is not closed" in outcome.stdout
