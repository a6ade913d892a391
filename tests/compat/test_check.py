import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from compat import upstream
from compat.index_server import wheel


@pytest.fixture
def pinned(project, index):
    upstream.publish(index)

    def configure(*pins, requirement="lib", more=""):
        tables = "".join(
            f"[[tool.regraft.pins]]\nname = 'pin{n or ''}'\n{pin}\n" for n, pin in enumerate(pins)
        )
        project.require(requirement, config=upstream.TRACKED + tables.replace("; ", "\n") + more)
        return project

    return configure


@pytest.mark.parametrize(
    ("pin", "message"),
    [
        ("symbol = 'lib.lost'", "lib has no lost"),
        ("symbol = 'lib.Moved'", "in 2.0 it is at lib.extra.Moved"),
        ("any_of = ['lib.lost', 'lib.never']", "lib has no never"),
        ("kind = 'not-deprecated'; symbol = 'lib.Aging'", "use Young"),
        ("kind = 'keyword'; symbol = 'lib.Config'; keyword = 'length'", "takes no keyword length"),
        ("kind = 'call'; symbol = 'lib.pad'; positional = 1", "requires side"),
        (
            "kind = 'default'; symbol = 'lib.Config'; keyword = 'beta'; value = '4e-2'",
            "defaults to 0.0, not 4e-2",
        ),
        ("kind = 'returns'; symbol = 'lib.Trainer.score'; count = 2", "returns 3 values, not 2"),
        ("kind = 'override'; symbol = 'lib.Trainer.forward'", "never called"),
        ("kind = 'override'; symbol = 'lib.Trainer.log'", "nothing in lib.Trainer calls log"),
        ("kind = 'override'; symbol = 'lib.Trainer.loss'; parameters = 'x'", "takes no keyword weight"),
        (
            "kind = 'override'; symbol = 'lib.Trainer.score'; count = 2",
            "returns 2 values where 3 are unpacked",
        ),
        ("kind = 'anchor'; symbol = 'lib.Trainer.loss'; text = 'x * 2'", "no match for 'x * 2'"),
        ("kind = 'anchor'; symbol = 'lib.Trainer.loss'; regex = 'x . \\d'", "no match"),
        ("kind = 'anchor'; symbol = 'lib.Trainer.loss'; code = 'return ($y*2)'", "no match"),
    ],
)
def test_each_kind_of_pin_fires_and_stays_quiet(pinned, pin, message):
    outcome = pinned(pin).run("check")
    assert outcome.statuses("pin") == {"1.0": "ok", "1.1": "ok", "2.0": "broken"}
    assert message in outcome.with_status("broken")[0]["message"]
    assert (outcome.status, outcome.json["schema"]) == (1, 1)


@pytest.mark.parametrize(
    ("limit", "more", "statuses"),
    [
        ("window = '<2'", "", ["ok", "ok", "expected"]),
        ("window = '<1.1'", "", ["ok", "broken", "expected"]),
        ("only = '<1.1'", "", ["ok"]),
        ("", "[[tool.regraft.known]]\npin = 'pin'\nversions = '>=2'\nreason = 'r'", ["ok", "ok", "expected"]),
        (
            "",
            "[[tool.regraft.known]]\npin = 'pin'\nversions = '>=1.1'\nreason = 'r'",
            ["ok", "broken", "expected"],
        ),
    ],
)
def test_version_ranges_and_known_breaks_must_be_true(pinned, limit, more, statuses):
    outcome = pinned(f"symbol = 'lib.lost'; {limit}", more=more).run("check")
    assert list(outcome.statuses("pin").values()) == statuses
    assert outcome.status == ("broken" in statuses)


def test_a_break_above_the_cap_warns_unless_strict_or_asked_about(pinned):
    project = pinned("symbol = 'lib.lost'", requirement="lib>=1.1,<2")
    outcome = project.run("check", form="table")
    assert outcome.status == 0
    assert "warning pin: lib 2.0 (above the cap)" in outcome.stdout
    assert project.run("check").statuses("pin") == {"1.1": "ok", "2.0": "broken"}
    assert project.run("check", "--strict").status == project.run("check", "--against", "lib=2.0").status == 1


def test_a_release_that_imports_what_its_allowed_dependency_lacks(pinned, index):
    index.publish(
        "addon", "1.0", {"addon/__init__.py": "from . import a", "addon/a.py": "from lib import lost"}
    )
    index.publish("addon", "1.1", {"addon/__init__.py": "from lib import lost"}, ["lib<2"])
    index.publish(
        "addon", "1.2", {"addon/__init__.py": "try:\n from lib import lost\nexcept ImportError:\n pass"}
    )
    pin = "kind = 'companion'; symbol = 'addon'; companion = 'lib'"
    outcome = pinned(pin, more="[tool.regraft.packages.addon]").run("check")
    assert outcome.statuses("pin") == {"1.0": "broken", "1.1": "ok", "1.2": "ok"}
    assert "allows lib 2.0, which lacks what it imports: lib.lost (in addon.a)" in outcome.stdout


def test_a_base_class_comes_from_the_dependency_of_the_releases_day(project, index):
    index.publish("lib", "1.0", {"lib/__init__.py": upstream.OLD}, day="2025-01-01")
    for version, day in (("1.0", "2025-02-01"), ("2.0", "2025-04-01")):
        index.publish(
            "addon", version, {"addon/__init__.py": "import lib\nclass T(lib.Trainer): ..."}, day=day
        )
    project.require(
        config="[tool.regraft]\npackages = {lib = {}, addon = {}}\npins = [{symbol = 'addon.T.forward'}]"
    )
    assert project.run("check").statuses("addon.T.forward") == {"1.0": "ok", "2.0": "ok"}
    index.publish("lib", "2.0", {"lib/__init__.py": upstream.NEW}, day="2025-03-01")
    assert project.run("check").statuses("addon.T.forward") == {"1.0": "ok", "2.0": "broken"}


def test_against_a_folder_a_wheel_and_a_git_ref(pinned):
    project = pinned("symbol = 'lib.lost'")
    project.write({"new.whl": wheel("lib", "2.5", {"lib/__init__.py": upstream.NEW})})
    project.write({"repo/src/lib/__init__.py": upstream.OLD, "repo/VERSION": "3.0.dev0"})

    def commit(branch):
        identity = ["-c", "user.name=t", "-c", "user.email=t@example.invalid"]
        for words in (
            ["init", "-q"],
            ["checkout", "-qb", branch],
            ["add", "."],
            [*identity, "commit", "-qm", "m"],
        ):
            subprocess.run(["git", *words], cwd="repo", check=True)

    def statuses(place):
        return project.run("check", "--against", f"lib={place}").statuses("pin")

    commit("stable")
    assert statuses("repo") == {"3.0.dev0": "ok"}
    project.write({"repo/src/lib/__init__.py": upstream.NEW})
    commit("main")
    url = f"git+{(project.folder / 'repo').as_uri()}"
    assert statuses("repo") == statuses(f"{url}@main") == {"3.0.dev0": "broken"}
    assert statuses(f"{url}@stable") == {"3.0.dev0": "ok"}
    assert statuses("new.whl") == {"2.5": "broken"}
    places = (f"{url}@nowhere", "nowhere", "9.9")
    assert [project.run("check", "--against", f"lib={place}").status for place in places] == [3, 2, 2]


@pytest.mark.parametrize(
    ("pin", "error"),
    [
        ("symbl = 'lib.pad'", "tool.regraft.pins[1]: unknown key 'symbl'; the nearest is symbol"),
        ("symbol = 'lib.pad'; windw = '<2'", "the nearest is window"),
        ("kind = 'retruns'", "unknown kind 'retruns'; the nearest is returns"),
        ("kind = 'returns'; symbol = 'lib.pad'; count = '2'", "count must be a whole number"),
        ("kind = 'keyword'; symbol = 'lib.pad'", "the key 'keyword' is missing"),
        ("symbol = 'lib.pad'; window = '2'", "not a version specifier"),
        ("symbol = 'libb.pad'", "'libb' is not tracked; the nearest is lib"),
        ("kind = 'anchor'; symbol = 'lib.pad'; regex = '('", "not valid"),
        ("symbol = ", "is not valid TOML"),
    ],
)
def test_a_mistake_in_the_configuration_is_explained(pinned, pin, error):
    outcome = pinned(pin).run("check")
    assert outcome.status == 2
    assert "pyproject.toml" in outcome.stderr
    assert error in outcome.stderr


def test_history_shows_a_names_life(pinned):
    project = pinned()
    moved = project.run("history", "lib.Moved", "--since", "1.1").json
    assert moved["releases"] == [{"version": "1.1", "present": True}, {"version": "2.0", "present": False}]
    assert moved["ranges"][1]["moved_to"] == ["lib.extra.Moved"]
    beta = project.run("history", "lib.Config.beta").json["ranges"]
    assert [(era["first"], era["last"], era["default"]) for era in beta] == [
        ("1.0", "1.1", "0.04"),
        ("2.0", "2.0", "0.0"),
    ]
    assert [project.run("history", name).status for name in ("lib.never", "lib..x", "nowhere.x")] == [1, 2, 2]


def test_a_project_without_configuration_is_told_whose_pins_are_checked(project):
    project.require("trl", config="[tool.regaft]")
    assert "regraft's own pins are checked" in project.run("check").stderr


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_report_that_cannot_be_written_is_no_verdict(pinned):
    command = [sys.executable, "-m", "regraft_compat", "check", *pinned("symbol = 'lib.pad'").options]
    with open("/dev/full", "w") as full:
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (3, "Error: cannot write the report: No space left on device\n")


def test_upstream_text_stays_text_in_every_report(pinned):
    project = pinned("kind = 'not-deprecated'; symbol = 'lib.Aging'")
    reports = {
        form: project.run("check", form=form).stdout for form in ("table", "markdown", "junit", "html")
    }
    assert not any("\x1b" in report for report in reports.values())
    assert "<script>alert(1)</script> ``` \\x1b[2J [red]" in reports["table"]
    assert "````text\nlib.Aging is deprecated" in reports["markdown"]
    assert "| 1.0 to 1.1 | ok |\n| 2.0 | broken |" in reports["markdown"]
    assert "<script>alert" not in reports["html"] and "&lt;script&gt;alert" in reports["html"]
    suites = ElementTree.fromstring(reports["junit"])
    assert suites.get("failures") == "1" and "<script>" in suites.find(".//failure").text


def test_the_pytest_plugin_is_inert_unless_asked(pinned, index, monkeypatch):
    project = pinned("symbol = 'lib.lost'", "symbol = 'lib.fresh'; window = '>=2'")
    project.write({"test_own.py": "def test_own(): assert 1 + 1 == 2"})
    settings = {
        "PIP_INDEX_URL": index.url,
        "REGRAFT_CACHE_DIR": project.cache,
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1,
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, str(value))

    def pytest_output(*flags):
        command = [sys.executable, "-m", "pytest", "-q", "-p", "regraft_compat.pytest_plugin", *flags]
        return subprocess.run(command, capture_output=True, text=True).stdout

    assert "1 passed in" in pytest_output() and not index.requests
    output = pytest_output("--regraft")
    assert "1 failed, 4 passed, 2 xfailed" in output and "pin[lib-2.0]" in output
