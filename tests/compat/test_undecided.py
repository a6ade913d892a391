"""What source alone cannot tell is never told as a verdict."""

from compat import upstream

GUARDED = "import lib\nlib.pad\nif lib.__version__.translate(table) == 'x':\n    lib.lost\n"


def test_a_use_that_may_never_run_is_unknown_under_against(project, index):
    upstream.publish(index)
    project.require("lib", config=upstream.TRACKED)
    project.write({"app.py": GUARDED})
    plain = project.run("check", form="table")
    assert plain.status == 0 and "Not checked: 1 use that source alone cannot decide" in plain.stdout
    named = project.run("check", "--against", "lib=2.0")
    assert (named.status, named.statuses("uses:lib.lost")) == (3, {"2.0": "unknown"})
    assert "other releases of lib" in named.json["not_checked"]
    known = "[[tool.regraft.known]]\npin = 'uses:lib.lost'\nversions = '>=2'\nreason = 'guarded'\n"
    project.require("lib", config=upstream.TRACKED + known)
    assert project.run("check", "--against", "lib=2.0").status == 0


def test_a_member_that_is_undecided_among_all_releases_is_so_alone(project, index):
    index.publish("lib", "1.0", {"lib/__init__.py": "class T:\n    def go(self): ..."})
    index.publish("lib", "2.0", {"lib/__init__.py": "from other import Base\nclass T(Base): ..."})
    project.require("lib", config=upstream.TRACKED)
    project.write({"app.py": "import lib\nclass Mine(lib.T):\n    def run(self):\n        self.go()\n"})
    among_all, alone = project.run("check"), project.run("check", "--against", "lib=2.0")
    assert alone.statuses("uses:lib.T.go").get("2.0") == among_all.statuses("uses:lib.T.go").get("2.0")
    assert alone.status == among_all.status == 3


def test_history_does_not_call_absent_what_it_could_not_determine(project, index):
    index.publish("lib", "1.0", {"lib/__init__.py": "class T: ..."})
    index.publish("lib", "2.0", {"lib/__init__.py": "from other import Base\nclass T(Base): ..."})
    project.require("lib", config=upstream.TRACKED)
    open_question = "whether lib.T.go is in lib 2.0 could not be determined."
    assert (
        project.run("history", "lib.T.go").stderr.strip()
        == f"lib.T.go was not found in lib 1.0; {open_question}"
    )
    outcome = project.run("history", "lib.T.go", "--since", "2.0")
    assert (outcome.status, outcome.stderr.strip()) == (3, open_question)


def test_check_says_what_its_scan_skipped(project, index):
    upstream.publish(index)
    project.require("lib", config=upstream.TRACKED)
    project.write({"app.py": "from lib import pad", "other.yaml": "a: 1"})
    assert "files or commands that a scan skips (1)" in project.run("check").json["not_checked"]
