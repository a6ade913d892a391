import json
import re
from dataclasses import replace

import pytest
from packaging.version import Version

from compat import upstream
from regraft.core.files import shipped_matrix
from regraft_compat.checks import training
from regraft_compat.project.config import for_checking, for_project

PYPROJECT = """\ufeff[project]
name = "app"
dependencies = [
    'lib >= 1.0, %s ; python_version >= "3"',  # raised with care
    "other<2",
]

[tool.regraft]
packages.lib   = {}
training = "results"
""".replace("\n", "\r\n")


@pytest.fixture
def capped(project, index):
    upstream.publish(index)
    index.publish("lib", "1.2", {"lib/__init__.py": upstream.OLD.replace("x * 2", "2 * x")})
    index.publish("lib", "2.1", {"lib/__init__.py": upstream.OLD})
    project.write({"pyproject.toml": (PYPROJECT % "<= 1.0").encode()})
    project.write(
        {"code.py": "from lib import Trainer, lost\nclass T(Trainer):\n def loss(self, x, **more): ..."}
    )
    return project


def record(project, version, passed=True):
    result = {"schema": 1, "versions": {"lib": version}, "passed": passed}
    project.write({f"results/lib-{version}.json": json.dumps(result)})


def written(project):
    return (project.folder / "pyproject.toml").read_bytes().decode()


def test_it_tells_how_far_what_blocks_and_what_changed(capped):
    outcome = capped.run("cap", "lib")
    report = outcome.json
    assert (report["current"], report["highest_safe"], report["blocked_at"], outcome.status) == (
        "1.0",
        "1.2",
        "2.0",
        0,
    )
    assert [blocker["pin"] for blocker in report["blockers"]] == ["uses:lib.lost"]
    assert "-        return x * 2\n+        return 2 * x" in report["diffs"]["lib.Trainer.loss"]
    assert [capped.run("cap", "lib", "--to", to).status for to in ("1.1", "2.0", "2.1", "7")] == [0, 1, 1, 2]
    assert "the highest safe version is 1.2; 2.0 is blocked" in capped.run("cap", "lib", form="table").stdout


@pytest.mark.parametrize(
    ("before", "after"), [("<= 1.0", "<= 1.1"), ("<1.1", "<=1.1"), ("==1.0.*", ">=1.0,<=1.1")]
)
def test_write_goes_only_as_far_as_training_and_keeps_the_formatting(capped, before, after):
    capped.write({"pyproject.toml": (PYPROJECT % before).encode()})
    record(capped, "1.2", passed=False)
    record(capped, "2.0")
    refused = capped.run("cap", "lib", "--write")
    assert refused.status == 1 and "lib 1.1 has no passing training result" in refused.json["refusal"]
    record(capped, "1.1")
    assert capped.run("cap", "lib", "--write", "--to", "1.2").status == 1
    assert written(capped) == PYPROJECT % before
    assert capped.run("cap", "lib", "--write").json["written"] == "1.1"
    assert written(capped) == PYPROJECT % after


def test_a_release_that_conflicts_with_another_cap_is_not_written(capped, index):
    for version in ("1.0", "2.0"):
        index.publish("other", version, {"other.py": ""})
    index.publish("lib", "1.3", {"lib/__init__.py": upstream.OLD}, ["other>=2"])
    for version in ("1.1", "1.2", "1.3"):
        record(capped, version)
    report = capped.run("cap", "lib", "--write").json
    assert report["conflict"] == "lib 1.3 requires other>=2, but the project requires other<2"
    assert report["written"] == report["highest_installable"] == "1.2"


def test_another_packages_own_cap_is_a_conflict_too(capped, index):
    index.publish("other", "1.0", {"other.py": ""}, ["lib<1.2"])
    capped.write({"regraft.toml": "packages.other = {}"})
    assert capped.run("cap", "lib").json["conflict"] == "other 1.0 requires lib<1.2, which excludes lib 1.2"


def test_a_release_that_cannot_be_read_is_not_safe(capped, index):
    index.fault = lambda handler: "lib-1.1" in handler.name and handler.reply(404)
    outcome = capped.run("cap", "lib")
    assert (outcome.status, outcome.json.get("highest_safe", "1.0")) == (3, "1.0")


@pytest.fixture
def plain(project, index):
    """A project with no training results, on a package that has `kept` from 1.0 to 1.2."""
    for version in ("0.8", "0.9", "1.0", "1.1", "1.2", "2.0"):
        source = f"def kept(rate={int(version > '1.0')}): ..." if version[0] == "1" else ""
        index.publish("lib", version, {"lib/__init__.py": f"{source}\nother = 1"})
    project.write({"regraft.toml": "packages.lib = {}", "code.py": "import lib\nlib.kept()"})
    return project


def test_a_release_that_the_range_allows_is_checked_all_the_same(plain):
    plain.require("lib>=1.0,<=2.0")
    asked = plain.run("cap", "lib", "--to", "2.0")
    assert (asked.status, asked.json["blocked_at"], asked.json["highest_safe"]) == (1, "2.0", "1.2")
    assert "other releases of lib" in asked.stderr
    assert plain.run("cap", "lib", "--to", "1.2").status == 0
    assert "there is no newer release; 1 old error not counted" in plain.run("cap", "lib").stderr
    assert (
        "file=code.py,line=2::lib 2.0: lib.kept"
        in plain.run("cap", "lib", "--to", "2.0", form="github").stdout
    )


def test_code_that_is_newer_than_the_pins_is_read(plain):
    plain.require("lib>=1.0,<=1.2")
    plain.write({"regraft.toml": "packages.lib = {}\npins = [{symbol = 'lib.other'}]"})
    assert plain.run("cap", "lib", "--to", "2.0").json["blockers"][0]["pin"] == "uses:lib.kept"
    assert plain.run("check", "--strict").statuses("uses:lib.kept")["2.0"] == "broken"
    plain.write({"regraft.toml": "packages.lib = {}\npins = [{symbol = 'lib.other'}]\nscan = []"})
    assert "Not checked" in (skipped := plain.run("cap", "lib", "--to", "2.0")).stderr
    assert (skipped.status, "the source, since `scan` is empty" in skipped.json["not_checked"]) == (0, True)


@pytest.mark.parametrize(
    ("requirement", "to", "changed"),
    [("lib==1.0", "1.2", True), ("lib>=1.0,<=1.1", "1.2", False), ("lib==1.1", "1.1", True)],
)
def test_a_default_is_compared_with_the_release_before(plain, requirement, to, changed):
    plain.require(requirement)
    messages = [change["message"] for change in plain.run("cap", "lib", "--to", to).json["changes"]]
    assert messages == ["lib.kept.rate is left at its default, 1; in lib 1.0 it was 0"] * changed


@pytest.mark.parametrize("stated", [{"python": ">=3.12"}, {"requires-python": ">=3.12"}])
def test_a_release_must_support_the_projects_pythons(plain, index, stated):
    index.publish("lib", "1.3", {"lib/__init__.py": "def kept(): ..."}, **stated)

    def asked(python, *requirements):
        plain.require(*requirements, config=python and f"requires-python = '{python}'")
        return plain.run("cap", "lib", "--to", "1.3")

    blocked = asked(">=3.10", "lib<=1.2")
    assert (
        blocked.status == 1 and "cannot be installed on 3.10, 3.11" in blocked.json["blockers"][0]["message"]
    )
    assert asked(">=3.12", "lib<=1.2").status == 0
    split = ("lib<=1.1; python_version < '3.12'", "lib<=1.2; python_version >= '3.12'")
    assert asked(">=3.10", *split).status == 0
    assert "lib 1.3 requires >=3.12, and the project states no range" in asked("", "lib<=1.2").stderr


def test_regrafts_training_results_are_never_a_projects_own(project, index):
    for version in ("0.24.0", "0.25.0"):
        index.publish("trl", version, {"trl/__init__.py": "kept = 1"})
    project.write({"code.py": "from trl import kept"})
    project.require("trl<=0.24.0", config=f"[tool.regraft]\ntraining = '{shipped_matrix() / 'training'}'")
    assert project.run("cap", "trl", "--write").json["written"] is None
    project.require("trl<=0.24.0")
    report = project.run("cap", "trl", "--write").json
    assert (report["highest_trained"], report["untrained"], report["written"]) == (
        "0.24.0",
        ["0.25.0"],
        "0.25.0",
    )


def test_a_suite_that_the_project_demands_must_have_passed_too(capped):
    capped.write({"pyproject.toml": written(capped).replace("= {}", "= { suites = ['models'] }").encode()})
    record(capped, "1.1")
    refused = capped.run("cap", "lib", "--write").json
    assert refused["written"] is None and refused["refusal"].endswith("models")
    for version, passed in (("1.1", True), ("1.2", False)):
        record(capped, version)
        result = {"schema": 1, "versions": {"lib": version}, "passed": passed}
        capped.write({f"results/models/lib-{version}.json": json.dumps(result)})
    assert capped.run("cap", "lib", "--write").json["written"] == "1.1"


def test_only_regraft_itself_demands_its_sweeps(tmp_path):
    assert for_checking(start=tmp_path).suites["transformers"] == ["families"]
    assert not any(for_project(tmp_path).suites.values())


def test_regrafts_further_suites_count_against_a_release_and_never_for_it(tmp_path):
    config = replace(for_checking(start=tmp_path), training=tmp_path)
    outcomes = {"trl-1.0": True, "random/trl-1.0": False, "options/trl-1.1": True}
    for name, passed in outcomes.items():
        result = {"schema": 1, "versions": {"trl": name[-3:]}, "passed": passed}
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.json").write_text(json.dumps(result))
    trained = training.read(config, "trl", print)
    assert trained.passed == trained.failed == {Version("1.0")}


def test_regrafts_own_results_count_whichever_code_made_them(tmp_path):
    config = replace(for_checking(start=tmp_path), training=tmp_path)
    makers = {
        "1.0": {},
        "1.1": {"regraft": "3fdacb9264a82ebe"},
        "1.2": {"regraft": "0.2.0", "commit": "d9697c1"},
    }
    for version, maker in makers.items():
        result = {"schema": 1, "versions": {"trl": version}, "passed": True, **maker}
        (tmp_path / f"trl-{version}.json").write_text(json.dumps(result))
    trained = training.read(config, "trl", pytest.fail)
    assert (trained.passed, trained.stale) == (set(map(Version, makers)), set())


POETRY = "[tool.poetry.dependencies]\n"
# A file, with `«old|new»` where it changes.
EDITS = [
    (
        "requirements.txt",
        "# lib<1.1\r\nlib-more<1.1\r\nLib[x] >= 1.0, «< 1.1|<= 1.2» \\\r\n ; os_name != 'x'  # lib<1.1\r\n",
    ),
    ("requirements.txt", "«lib==1.0|lib>=1.0,<=1.2» --config-settings=a=b"),
    ("requirements.txt", "lib«|<=1.2»  # lib\n"),
    ("requirements/train.txt", "lib«~=1.0.0|>=1.0.0,<=1.2»\n"),
    ("setup.cfg", "[metadata]\nkeywords =\n  lib\n[options]\ninstall_requires =\n\tx\n\tlib«|<=1.2» # why\n"),
    ("setup.cfg", "[options.extras_require]\nold = lib<0.9\nnew =\n  lib«<1.1|<=1.2»\n"),
    ("setup.py", "# é\nsetup(extras_require={'lib': ['lib>=1.0«|,<=1.2»']})  # 'lib>=1.0'\n"),
    ("setup.py", 'setup(keywords=["lib"], install_requires=["x", "lib«|<=1.2»"])\n'),
    ("setup.py", "setup(é='', extras_require={'a': ['lib«<1.1|<=1.2»'], 'b': ['lib«<1.1|<=1.2»']})"),
    ("setup.py", 'NEEDS = """\nx\nlib«<1.1|<=1.2»\n"""\nsetup(install_requires=NEEDS)\n'),
    ("pyproject.toml", "[project]\nkeywords = ['lib']\ndependencies = [ 'lib[a]«|<=1.2»' ,'x' ] # c\n"),
    (
        "pyproject.toml",
        "[dependency-groups]\na = ['lib («<1.1|<=1.2»)']\n"
        "[tool.uv]\nconstraint-dependencies = ['lib«<=1.0|<=1.2»']",
    ),
    ("pyproject.toml", POETRY + 'lib   = "«~1.0|>=1.0,<=1.2»"  # why\n'),
    ("pyproject.toml", POETRY + "lib = { version = '0.8  || «1.0|>=1.0,<=1.2»', extras = ['a'] }\n"),
    (
        "pyproject.toml",
        POETRY + "lib = [\n {version = '0.8', python = '<3.9'}, # old\n"
        " {version = '>= 1.0, «< 1.1|<= 1.2»', python = '>=3.9'},\n]",
    ),
    ("pyproject.toml", POETRY + "lib = '«*|<=1.2»'\n"),
]


@pytest.mark.parametrize(("name", "text"), EDITS)
def test_write_edits_every_format_and_nothing_else(plain, name, text):
    before, after = (re.sub("«(.*?)\\|(.*?)»", side, text).encode() for side in (r"\1", r"\2"))
    plain.write({name: before})
    outcome = plain.run("cap", "lib", "--write")
    assert (outcome.status, outcome.json.get("edited")) == (0, [name]), outcome
    assert (plain.folder / name).read_bytes() == after


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-8-sig", "latin-1"])
def test_write_follows_includes_and_keeps_the_encoding(plain, encoding):
    text = "\ufeff" * (encoding == "utf-16-be") + "# café\nlib<=%s\n"
    plain.write({"requirements.txt": "-c pins.txt\nlib<=1.0", "pins.txt": (text % "1.0").encode(encoding)})
    assert plain.run("cap", "lib", "--write").json["edited"] == ["pins.txt", "requirements.txt"]
    assert (plain.folder / "pins.txt").read_bytes() == (text % "1.2").encode(encoding)


def test_a_hashed_pin_is_not_edited_and_nothing_is_left_half_done(plain):
    files = {"requirements.txt": "-c lock.txt\nlib<=1.0", "lock.txt": "lib==1.0 \\\n  --hash=sha256:00"}
    plain.write(files)
    outcome = plain.run("cap", "lib", "--write")
    assert outcome.status == 2 and "its hashes would no longer match" in outcome.stderr
    assert {name: (plain.folder / name).read_text() for name in files} == files


@pytest.mark.parametrize(
    ("before", "after"),
    [("", ">=1.0,<=1.2"), (">=0.8,<=1.1", ">=1.0,<=1.2"), ("==1.2", ">=1.0,<=1.2"), ("~=1.1", ">=1.0,<2")],
)
def test_a_floor_and_a_first_cap(plain, before, after):
    plain.write({"requirements.txt": f"lib{before}\n"})
    report = plain.run("cap", "lib", "--floor", "--write").json
    assert (report["floor"], report["highest_safe"], report["blocked_at"]) == ("1.0", "1.2", "2.0")
    assert [blocker["version"] for blocker in report["floor_blockers"]] == ["0.9"]
    assert (plain.folder / "requirements.txt").read_text() == f"lib{after}\n"


def test_a_cap_that_cannot_be_decided_stays_where_it_is(plain):
    plain.require("lib<=2.0")
    plain.write({"code.py": "import lib\nlib.other", "bad.py": "def ("})
    outcome = plain.run("cap", "lib")
    assert (outcome.status, outcome.json["highest_safe"]) == (3, "2.0")
    assert "capped at 2.0, which could not be decided. Not checked" in outcome.stderr
    assert "other releases of lib in the range" in outcome.stderr


def test_a_first_cap_tells_of_the_releases_below_that_fail(plain):
    plain.require("lib>=0.8")
    assert "the range allows lib 0.9, which does not pass" in plain.run("cap", "lib").stderr


def test_a_compiled_requirements_file_is_not_made_a_range(plain):
    lock = "#\n# This file is autogenerated by pip-compile with Python 3.11\nlib==1.0\n"
    plain.write({"requirements.in": "lib<=1.0", "requirements.txt": lock})
    outcome = plain.run("cap", "lib", "--write")
    assert outcome.json["edited"] == ["requirements.in"] and "generate that file again" in outcome.stderr
    assert (plain.folder / "requirements.txt").read_text() == lock


def test_a_loose_pin_file_does_not_scan_what_lies_around_it(plain):
    (plain.folder / "regraft.toml").unlink()
    plain.write({"pins.toml": "packages.lib = {}\npins = [{symbol = 'lib.other'}]"})
    outcome = plain.run("check", "--config", "pins.toml")
    assert outcome.status == 0 and "the project's source" in outcome.json["not_checked"]
