"""Code that refuses a release, or is declared not to be for it, is not checked there."""

import pytest

from compat import upstream
from compat.scanning.test_flow import finds_what_is_marked

CHECKS = """
import os, lib
from importlib.metadata import version
from elsewhere import require_version

def needs(requirement):
    if os.environ.get("UNCHECKED"):
        return
    require_version(requirement, "a hint")
def needs_old():
    needs("lib>=1,<2")
def refuse_new():
    if version("lib") >= "2":
        raise ImportError
def sometimes(option):
    if not option:
        return
    require_version("lib<2")
def only_warn():
    if lib.__version__ >= "2":
        print("untested")
"""
CASES = {
    "calls": {
        "checks.py": CHECKS,
        "code.py": """
            import checks, lib
            from checks import needs, require_version
            def direct():
                lib.Moved  # moved lib.Moved
                require_version("lib<2")
                lib.lost
            def wrapped():
                needs("lib<2")
                helper()
            def helper():
                lib.lost
            def twice():
                checks.needs_old()
                lib.lost
            def raising():
                checks.refuse_new()
                lib.lost
            def open_ways(option):
                checks.sometimes(option)
                checks.only_warn()
                needs("lib>=1")
                lib.lost  # removed lib.lost
            class Old(lib.Trainer):
                def __init__(self):
                    try:
                        require_version("lib<2")
                    except ImportError as error:
                        raise RuntimeError from error
                def forward(self, x): ...
            def caught():
                try:
                    require_version("lib<2")
                except ImportError:
                    lib.lost  # removed lib.lost
                else:
                    lib.Moved
        """,
    },
    "imports": {
        "checks.py": CHECKS,
        "old/__init__.py": "from checks import refuse_new\nrefuse_new()",
        "old/inner.py": "from lib import lost",
        "user.py": "import old.inner\nfrom lib import lost",
        "optional.py": "try:\n import old\nexcept Exception: pass\nfrom lib import lost  # removed lib.lost",
    },
    "comments": {
        "whole.py": '"""Old."""\n# regraft: requires lib>=1.0, <2\nfrom lib import lost',
        "part.py": """
            import lib
            # regraft: requires lib<2
            @decorated
            def above():
                lib.lost
            def inside():
                lib.lost
                pass  # regraft: requires lib<2 the old image
            def other():
                lib.lost  # removed lib.lost
        """,
    },
    "settings": {
        "regraft.toml": "[requires]\n'legacy' = 'lib<2'\n'part.py::old' = 'lib==1.0'",
        "legacy/a.py": "from lib import lost",
        "part.py": "import lib\ndef old(): lib.lost\ndef new(): lib.lost  # removed lib.lost",
    },
}


@pytest.fixture(autouse=True)
def _published(project, index):
    upstream.publish(index)
    project.require("lib", config=upstream.TRACKED)


@pytest.mark.parametrize("files", CASES.values(), ids=CASES)
def test_only_what_can_run_is_found_and_the_rest_is_named(project, files):
    assert "lib 2.0 in the code that" in finds_what_is_marked(project, files).stderr
    assert project.run("check").status == 1


def test_a_loop_over_requirements_is_a_check(project):
    source = """
        import lib
        from importlib.metadata import version
        BELOW = {"other": "1", "lib": "2"}
        def check():
            for requirement in ("other>=1", "lib<2"):
                require_version(requirement)
        def called():
            check()
            lib.lost
        def inline():
            for name, bound in BELOW.items():
                try:
                    installed = version(name)
                except PackageNotFoundError as error:
                    raise RuntimeError from error
                if Version(installed) >= Version(bound):
                    raise RuntimeError
            lib.lost
        def only_warns():
            for name, bound in BELOW.items():
                if version(name) >= bound:
                    print(name)
            lib.lost  # removed lib.lost
        def skips():
            for name, bound in BELOW.items():
                if version(name) >= bound:
                    continue
                print(name)
            lib.lost  # removed lib.lost
    """
    assert not finds_what_is_marked(project, source).json["undecided"]


def test_a_check_that_mirrors_the_cap_hides_nothing_above_it(project):
    project.require("lib<2", config=upstream.TRACKED)
    project.write({"code.py": "require_version('lib<2')\nfrom lib import lost"})
    outcome = project.run("cap", "lib")
    assert outcome.json["blocked_at"] == "2.0" and "code.py:1 refuses lib 2.0" in outcome.stderr
    project.write({"code.py": "# regraft: requires lib<2\nfrom lib import lost"})
    assert project.run("cap", "lib").json["highest_safe"] == "2.0"


def test_a_range_that_is_none_is_named(project):
    project.write({"code.py": "# regraft: requires something new\nimport lib"})
    assert "names no range" in project.run("scan", ".").json["skipped"][0]
    project.write({"regraft.toml": "requires.'code.py' = 'lbi<2'"})
    assert project.run("scan", ".").status == 2
