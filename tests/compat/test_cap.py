import json

import pytest

from compat import upstream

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
    assert report["written"] == "1.2"


def test_another_packages_own_cap_is_a_conflict_too(capped, index):
    index.publish("other", "1.0", {"other.py": ""}, ["lib<1.2"])
    capped.write({"regraft.toml": "packages.other = {}"})
    assert capped.run("cap", "lib").json["conflict"] == "other 1.0 requires lib<1.2, which excludes lib 1.2"


def test_a_release_that_cannot_be_read_is_not_safe(capped, index):
    index.fault = lambda handler: "lib-1.1" in handler.name and handler.reply(404)
    outcome = capped.run("cap", "lib")
    assert (outcome.status, outcome.json.get("highest_safe", "1.0")) == (3, "1.0")
