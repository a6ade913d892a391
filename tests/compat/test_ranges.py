"""Every release that some installation of the project may get is checked, and no other."""

import pytest

from regraft_compat.project import files as limits

PROJECT = "[project]\nname = 'app'\n"
EXTRAS = "[project.optional-dependencies]\n"
POETRY = "[tool.poetry.dependencies]\n"


@pytest.fixture(autouse=True)
def _published(project, index):
    for version in ("1.0", "1.1", "1.2", "1.3rc1", "2.0"):
        index.publish("lib", version, {"lib/__init__.py": "kept = 1"})
    index.publish("lib", "1.1.5", {"lib/__init__.py": "kept = 1"}, yanked=True)
    project.write({"regraft.toml": "packages.lib = {}", "code.py": "from lib import kept"})


def toml(*parts):
    return {"pyproject.toml": "\n".join(parts)}


def needs(*requirements):
    return f"{PROJECT}dependencies = {list(requirements)!r}"


CASES = {
    "markers": (
        toml(needs('lib==1.0; python_version < "3.12"', 'lib==1.2; python_version >= "3.12"')),
        "1.0 1.2",
    ),
    "platforms": (toml(needs("lib>=1.1", 'lib<1.2; os_name == "nt"', 'lib<2; os_name != "nt"')), "1.1 1.2"),
    "a rare marker": (toml(needs('lib==1.0; os_name == "posix"', 'lib==2.0; os_name == "java"')), "1.0 2.0"),
    "a dead marker": (
        toml(
            needs('lib==1.0; python_version < "3.9"', 'lib==1.2; python_version >= "3.9"'),
            "requires-python = '>=3.10'",
        ),
        "1.2",
    ),
    "extras": (toml(PROJECT, EXTRAS, "old = ['lib==1.0']\nnew = ['lib==2.0']"), "1.0 2.0"),
    "an extra within the base": (toml(needs("lib<2"), EXTRAS, "new = ['lib>=1.1']"), "1.0 1.1 1.2"),
    "an open base": (toml(needs("lib"), EXTRAS, "old = ['lib==1.0']"), "1.0 1.1 1.2 2.0"),
    "an own extra": (toml(PROJECT, EXTRAS, "a_b = ['lib<1.2']\nall = ['App[a-b]', 'lib>=1.1']"), "1.0 1.1"),
    "groups in a circle": (
        toml(
            "[dependency-groups]\na = ['lib<1.2', {include-group = 'B'}]",
            "b = ['lib>1.0', {include-group = 'a'}]",
        ),
        "1.1",
    ),
    "PDM's editables": (toml("[dependency-groups]\na = ['-e file:///${PROJECT_ROOT}/a', 'lib<1.1']"), "1.0"),
    "uv constraints": (toml(needs("lib>1.0"), "[tool.uv]\nconstraint-dependencies = ['lib<2']"), "1.1 1.2"),
    "uv overrides": (toml(needs("lib<1.1"), "[tool.uv]\noverride-dependencies = ['lib==2.0']"), "2.0"),
    "dynamic": (
        toml("[tool.setuptools.dynamic]\ndependencies.file = 'deps.lst'") | {"deps.lst": "lib<1.1"},
        "1.0",
    ),
    "Poetry's or": (toml(POETRY, "lib = '~1.0 || ~1.2'"), "1.0 1.2"),
    "Poetry's exclusions": (toml(POETRY, "lib = '^1.0,!=1.1'"), "1.0 1.2"),
    "Poetry's lists": (
        toml(
            POETRY,
            "python = '^3.10'",
            "lib = [{version = '1.0', python = '<3.9'}, {version = '1.1', python = '~3.10'},",
            "{version = '2.*', python = '>=3.11'}]",
        ),
        "1.1 2.0",
    ),
    "setup.cfg": (
        {"setup.cfg": "[options]\ninstall_requires =\n\tlib<2  # why\n[options.extras_require]\nx = lib>1.0"},
        "1.0 1.1 1.2",
    ),
    "setup.cfg with CR": (
        {"setup.cfg": b"[options]\rpython_requires = >=3.9  # why\rinstall_requires = x; lib==1.1"},
        "1.1",
    ),
    "setup.cfg's file": (
        {"setup.cfg": "[options]\ninstall_requires = file: deps.lst", "deps.lst": "lib==1.1"},
        "1.1",
    ),
    "setup.py": (
        {
            "setup.py": "BASE = ['lib<2']\nsetup(install_requires=BASE + ['x'], keywords=['lib'],"
            " extras_require={'a': ['lib>1.0']})"
        },
        "1.0 1.1 1.2",
    ),
    "options": ({"requirements.txt": "lib<1.2 --config-settings=a=b\n--pre\n--use-feature x"}, "1.0 1.1"),
    "constraints": ({"requirements.txt": "-c 'my pins.txt'\nlib>1.0", "my pins.txt": "lib<2"}, "1.1 1.2"),
    "an indirect constraint": ({"requirements.txt": "-cpins.txt", "pins.txt": "lib==1.2"}, "1.2"),
    "several files": ({"requirements.txt": "lib==1.0", "requirements/gpu.txt": "lib==2.0"}, "1.0 2.0"),
    "a bare name": (toml(needs("lib")) | {"requirements.txt": "lib==1.1"}, "1.1"),
    "UTF-16": ({"requirements.txt": "\tlib == 1.1 \r\n".encode("utf-16")}, "1.1"),
    "metadata": (
        {"PKG-INFO": "Requires-Dist: lib==1.0; extra == 'a'\nRequires-Dist: lib==1.2; extra == 'b'"},
        "1.0 1.2",
    ),
    "a side file's floor": (toml(needs("lib<=1.2")) | {"requirements/a.txt": "lib>=1.1"}, "1.0 1.1 1.2"),
    "a side file's own pin": (toml(needs("lib==1.0")) | {"requirements/a.txt": "lib==2.0"}, "1.0 2.0"),
    "a local build": ({"requirements.txt": "lib==1.1+cu128"}, "1.1"),
    "a pre-release": ({"requirements.txt": "lib==1.3rc1"}, "1.3rc1"),
    "from a pre-release": ({"requirements.txt": "lib>=1.3rc1"}, "1.3rc1 2.0"),
    "only a pre-release": ({"requirements.txt": "lib>1.2,<2"}, "1.3rc1"),
    "a yanked pin": ({"requirements.txt": "lib===1.1.5"}, "1.1.5"),
}


@pytest.mark.parametrize("case", CASES)
def test_the_releases_that_are_checked(project, case):
    files, expected = CASES[case]
    project.write(files)
    outcome = project.run("scan", "code.py")
    assert (outcome.json.get("releases"), outcome.stderr.count("warning:")) == ({"lib": expected.split()}, 0)


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ({"requirements.txt": "lib=1.0"}, "not a valid requirement"),
        (toml(PROJECT, "requires-python = '3.11'"), "which is no range"),
        ({"requirements.txt": "-r gone.txt"}, "gone.txt, which is no file"),
        ({"requirements.txt": "-i ${REGRAFT_TEST_UNSET}"}, "that index is not asked"),
        ({"requirements.txt": "lib @ git+https://me:s3cret@example.invalid/lib"}, "not from an index"),
        ({"requirements.txt": "-e git+https://me:s3cret@example.invalid/x.git#egg=lib"}, "not from an index"),
        ({"requirements.txt": "lib @ git+https://me:s3cret/x@example.invalid/lib"}, "not from an index"),
        ({"requirements.txt": "lib https://me:s3cret@example.invalid/lib"}, "not a valid requirement"),
        (toml(needs("git+https://me:s3cret@example.invalid/lib")), "not a valid requirement"),
        ({"requirements.txt": "git+https://example.invalid/lib.git@main"}, "not from an index"),
        (toml(needs("lib"), "[tool.uv.sources]\nlib.path = '../lib'"), "not from an index"),
        (toml("[tool.uv.sources]\nlib.index = 'lost'"), "the index 'lost', which it does not define"),
        (toml(POETRY, "lib.git = 'https://example.invalid/lib'"), "not from an index"),
    ],
)
def test_what_is_not_heeded_is_said(project, files, said):
    project.write(files)
    outcome = project.run("scan", "code.py")
    assert said in outcome.stderr and "s3cret" not in outcome.stdout + outcome.stderr


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (toml("project = 1"), "project must be a table"),
        (toml(PROJECT, "dependencies = 'lib'"), "project.dependencies must be a list"),
        (toml("tool = 1"), "tool must be a table"),
        (toml(POETRY, "lib = '^x'"), "lib has a constraint that is not valid"),
        (toml("[[tool.uv.index]]\nname = 'x'"), "each index needs a valid url"),
        ({"requirements.txt": "lib\n-r"}, "requirements.txt:2: an option lacks its value"),
        (toml("a = " + "[" * 100_000), "nested more than 50 deep"),
        (toml("a = " + "[" * 60 + "]" * 60), "nested more than 50 deep"),
        (toml("a" + ".a" * 100_000 + " = 1"), "nested more than 50 deep"),
        ({"requirements.txt": b"#" * ((limits.SIZE_LIMIT_MIB << 20) + 1)}, "limit of 4 MiB"),
        ({f"{n or 'requirements'}.txt": f"-r {n + 1}.txt" for n in range(60)}, "more than 50 deep"),
    ],
)
def test_a_file_that_is_wrong_or_past_a_limit_is_refused(project, files, cause):
    project.write(files)
    outcome = project.run("scan", "code.py")
    assert (outcome.status, cause in outcome.stderr) == (2, True), outcome


def test_an_index_that_is_asked_for_needs_no_valid_settings_on_the_machine(project, monkeypatch):
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", "s3://bucket/simple")
    outcome = project.run("scan", "code.py")
    assert outcome.status == 0 and "in a PIP_ or UV_ variable" in outcome.stderr


@pytest.mark.parametrize(
    ("files", "is_left_out"),
    [
        (toml(needs("lib>=2"), "requires-python = '>=3.10,<3.12'"), True),
        (toml(needs("lib>=2"), "requires-python = '>=3.10'"), False),
        (toml(needs("lib>=2"), "[tool.uv]\nexclude-newer = '2025-06-01'"), True),
        (
            toml(
                needs("lib>=2"), "[tool.uv]\nexclude-newer = '2025-06-01'\nexclude-newer-package.lib = false"
            ),
            False,
        ),
        (toml(needs("lib>=2"), "[tool.uv]\nexclude-newer = '1 week'"), False),
        (toml(needs("lib>=2", "numbers<2")), True),
        (toml(needs("lib>=2", "numbers<2"), "[tool.uv]\noverride-dependencies = ['numbers<2']"), False),
        (toml(needs("lib>=2"), EXTRAS, "a = ['numbers<2']"), False),
        (toml(needs("lib>=2", "peft")), True),
    ],
)
def test_a_release_that_can_never_be_installed_is_left_out(project, index, files, is_left_out):
    index.publish("lib", "3.0", {"lib/__init__.py": ""}, ["numbers>=2"], day="2026-01-01", python=">=3.12")
    index.publish("peft", "0.20", {"peft/__init__.py": ""}, ["lib<3"])
    index.publish("numbers", "1.0", {"numbers.py": ""})
    index.publish("numbers", "2.0", {"numbers.py": ""})
    project.write(files)
    for outcome in (project.run("scan", "code.py"), project.run("check")):
        assert outcome.status == (not is_left_out)
        assert ("lib 3.0, which the project cannot install" in outcome.stderr) == is_left_out
