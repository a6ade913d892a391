import json
import re

import pytest

from compat import upstream
from compat.index_server import as_bytes


@pytest.fixture(autouse=True)
def _published(project, index):
    upstream.publish(index)
    project.require("lib", config=upstream.TRACKED)


DRIFTING = {
    "imports": """
        from lib import pad, lost  # removed lib.lost
        import lib as alias
        from lib import (
            Moved as M,  # moved lib.Moved
            Aging,  # deprecated lib.Aging
        )
        alias.lost()  # removed lib.lost
        lost(), M()
        importlib.import_module("lib").lost  # removed lib.lost
        getattr(alias, "lost")  # removed lib.lost
    """,
    "star": """
        from lib import *
        print(lost, something_else)  # removed lib.lost
    """,
    "calls": """
        import lib
        Alias = lib.Config
        config = Alias(
            beta=1,
            length=2,  # keyword lib.Config.length
        )
        config.length  # removed lib.Config.length
        lib.pad(1)  # required lib.pad
        lib.Config()  # default lib.Config.beta
        options = {"length": 1}
        lib.Config(**options)  # keyword lib.Config.length
        def f(trainer: lib.Trainer):
            a, b = trainer.score(1)  # returns lib.Trainer.score
    """,
    "subclasses": """
        from lib import Trainer
        class Mixin:
            def log(self): ...  # override lib.Trainer.log
        class Mine(Mixin, Trainer):
            def forward(self, x): ...  # override lib.Trainer.forward
            def loss(self, x):  # override lib.Trainer.loss
                return super().loss(x)  # required lib.Trainer.loss
            def own(self):
                a, b = self.score(self.model)  # returns lib.Trainer.score
                self.set_elsewhere
    """,
    "patching": """
        import inspect, re, lib
        from unittest import mock
        lib.Trainer.forward = print  # monkeypatch lib.Trainer.forward
        setattr(lib, "lost", print)  # monkeypatch lib.lost
        mock.patch("lib.Config.length")  # monkeypatch lib.Config.length
        lib.Trainer.my_own_marker = True
        OLD = "x * 2"
        source = inspect.getsource(lib.Trainer.loss)
        assert OLD in source  # anchor lib.Trainer.loss
        source.replace(OLD, "x")  # anchor lib.Trainer.loss
        re.sub(r"x \\* \\d", "x", source)  # anchor lib.Trainer.loss
        source.replace("return", "yield")
    """,
    "guards that do not guard": """
        import lib
        try:
            from lib import lost  # removed lib.lost
        except KeyError:
            pass
        try:
            from lib import never
        except ImportError:
            from lib import lost  # removed lib.lost
        if lib.__version__ >= "1.1":
            lib.lost  # removed lib.lost
        if hasattr(lib, "pad") or options.verbose:
            lib.lost  # removed lib.lost
    """,
}


@pytest.mark.parametrize("source", DRIFTING.values(), ids=DRIFTING)
def test_exactly_the_marked_lines_are_found(project, source):
    project.write({"code.py": source})
    outcome = project.run("scan", "code.py")
    lines = enumerate(as_bytes(source).decode().splitlines(), 1)
    marked = [
        (n, *mark.groups(), ["2.0"]) for n, line in lines if (mark := re.search(r"# (\w+) (\S+)$", line))
    ]
    assert [(f["line"], f["kind"], f["symbol"], f["versions"]) for f in outcome.json["findings"]] == marked
    assert outcome.status == 1


@pytest.mark.parametrize(
    "source",
    [
        "try:\n from lib import Moved\nexcept ImportError:\n from lib.extra import Moved\nMoved()",
        "try:\n from lib import lost\n HAS = True\nexcept Exception:\n HAS = False\nif HAS:\n lib.Moved",
        "try:\n from lib import lost\nexcept ImportError:\n lost = None\nif lost is not None:\n lib.Moved",
        "try:\n lib.Config(beta=1, length=1)\nexcept TypeError:\n pass",
        "try:\n lib.lost\nexcept AttributeError:\n lib.fresh",
        "with contextlib.suppress(ImportError):\n from lib import lost",
        "if hasattr(lib, 'lost'):\n lib.lost()\nelse:\n lib.fresh()",
        "def f():\n if not hasattr(lib, 'lost'):\n  return\n lib.lost()",
        "hasattr(lib, 'lost') and lib.lost()",
        "f = getattr(lib, 'lost', None)\nif f:\n f()",
        "if Version(lib.__version__) < Version('2'):\n lib.lost\nelse:\n lib.fresh",
        "NEW = parse(version('lib')) >= parse('2.0')\nf = lib.fresh if NEW else lib.lost",
        "from lib import __version__ as v\nif Version(v).major < 2:\n lib.lost",
        "if tuple(int(p) for p in lib.__version__.split('.')[:2]) <= (1, 1):\n lib.lost",
        "if lib.__version__.startswith('1.'):\n lib.lost",
        "def newer(v):\n return Version(lib.__version__) >= Version(v)\nif not newer('2.0'):\n lib.lost",
        "if is_lib_version('<', '2.0'):\n lib.lost",
        "if LIB_VERSION_IS_OLD:\n lib.lost",
        "if 'length' in inspect.signature(lib.Config).parameters:\n lib.Config(beta=1, length=1)",
        "if 'length' in {f.name for f in fields(lib.Config)}:\n lib.Config(beta=1, length=1)",
        "options = dict(length=1)\noptions.pop('length')\nlib.Config(**options)",
        "if TYPE_CHECKING:\n from lib import lost",
        "# lib.lost\n'lib.lost'\ndef f(lib):\n lib.lost\n[lib.lost for lib in x]",
        "lib.pad(*arguments)",
        "class T(lib.Trainer):\n def forward(self, x): ...\n def train(self):\n  self.forward(1)",
        "class T(lib.Trainer):\n def loss(self, x, **more): ...\n def helper(self): ...",
        "s = inspect.getsource(lib.Trainer.loss)\nif 'x * 2' in s:\n s.replace('x * 2', '')\nelse:\n other()",
    ],
)
def test_guarded_code_raises_no_alarm(project, source):
    project.write({"code.py": f"import lib\n{source}"})
    outcome = project.run("scan", ".")
    assert (outcome.json["findings"], outcome.status) == ([], 0)


def test_names_flags_and_base_classes_are_followed_across_files(project):
    project.write(
        {
            "app/__init__.py": "",
            "app/base.py": """
                import lib
                from lib import Config
                OLD = lib.__version__ < '2'
                class Base(lib.Trainer): ...
            """,
            "app/use.py": """
                from . import base
                from app.base import OLD, Config
                class Mine(base.Base):
                    def forward(self, x): ...
                if OLD:
                    Config(beta=1, length=1)
                Config(beta=1, length=1)
            """,
            ".venv/other.py": "from lib import lost",
        }
    )
    found = [(f["file"], f["line"]) for f in project.run("scan", ".").json["findings"]]
    assert found == [("app/use.py", 4), ("app/use.py", 7)]


def test_notebooks_are_read_cell_by_cell(project):
    sources = [
        "%%bash\necho 'it",
        "!pip install it's \\\n  more\nimport lib",
        "x = (1\n% 2)\n%time lib.lost()",
        "def (",
    ]
    cells = [{"cell_type": "markdown", "source": "lib.lost"}]
    cells += [{"cell_type": "code", "source": source.splitlines(True)} for source in sources]
    project.write({"run.ipynb": json.dumps({"cells": cells})})
    report = project.run("scan", ".").json
    assert [(f["file"], f["cell"], f["line"]) for f in report["findings"]] == [("run.ipynb", 4, 3)]
    assert len(report["errors"]) == 1 and "cell 5 of run.ipynb cannot be parsed" in report["errors"][0]


def test_odd_files_are_read_and_an_unparsable_one_is_named(project):
    project.write({"bad.py": "def (", "good.py": "import lib"})
    outcome = project.run("scan", ".")
    assert outcome.status == 3 and "bad.py cannot be parsed" in outcome.json["errors"][0]
    project.write(
        {
            "a.py": b"\xef\xbb\xbf#\r\nfrom lib import lost\r\n",
            "b.py": b"# coding: latin-1\nfrom lib import lost #\xe9",
        }
    )
    assert [(f["file"], f["line"]) for f in project.run("scan", ".").json["findings"]] == [
        ("a.py", 2),
        ("b.py", 2),
    ]


@pytest.mark.parametrize(
    "files",
    [
        {"pyproject.toml": "[project]\ndependencies = ['Lib>=1.1,<2']"},
        {"pyproject.toml": "[project.optional-dependencies]\ntrain = ['lib~=1.1']"},
        {"pyproject.toml": "[tool.poetry.dependencies]\nlib = '^1.1'"},
        {
            "requirements.txt": "-r more.in\n",
            "more.in": b"\xef\xbb\xbflib[all]==1.1 \\\r\n --hash=x # why\r\n",
        },
        {"setup.py": "setup(name='app', install_requires=['lib>1.0,<2'])"},
        {"setup.cfg": "[options]\ninstall_requires =\n  lib==1.1.*"},
    ],
    ids=lambda files: next(iter(files)),
)
def test_the_range_comes_from_the_projects_requirements(project, files):
    project.write(
        {"pyproject.toml": "", "regraft.toml": "packages.lib = {}", "src/code.py": "from lib import lost"}
        | files
    )
    outcome = project.run("scan", "src")
    assert (outcome.json["releases"], outcome.status) == ({"lib": ["1.1"]}, 0)
    assert project.run("scan", "src", "--against", "lib=2.0").status == 1


def test_warnings_count_only_when_strict(project):
    project.write({"code.py": "from lib import Aging, Config\nConfig()"})
    assert [project.run("scan", ".", *flags).status for flags in ((), ("--strict",))] == [0, 1]
    assert {f["kind"] for f in project.run("scan", ".", "--against", "lib=2.0").json["findings"]} == {
        "default",
        "deprecated",
    }


def test_a_companion_that_the_project_allows_is_checked(project, index):
    index.publish("peft", "0.17.0", {"peft/__init__.py": "from transformers import HybridCache"})
    index.publish("transformers", "4.57.0", {"transformers/__init__.py": "class HybridCache: ..."})
    index.publish("transformers", "5.0.0", {"transformers/__init__.py": ""})
    project.write({"code.py": "import peft"})
    project.require("peft", "transformers")
    assert [(f["kind"], f["versions"]) for f in project.run("scan", ".").json["findings"]] == [
        ("companion", ["0.17.0"])
    ]
    project.require("peft", "transformers<5")
    assert project.run("scan", ".").json["findings"] == []


def test_written_pins_check_what_the_scan_did(project):
    project.write({f"m{number}.py": source for number, source in enumerate(DRIFTING.values())})
    project.write(
        {"guarded.py": "import lib\nif hasattr(lib, 'fresh'):\n lib.fresh()", "regraft.toml": "# mine\n"}
    )
    project.run("scan", ".", "--write-pins")
    written = (project.folder / "regraft.toml").read_text()
    assert written.startswith("# mine\n")
    assert "Added 0 pins" in project.run("scan", ".", "--write-pins").stderr
    assert (project.folder / "regraft.toml").read_text() == written
    outcome = project.run("check")
    assert outcome.statuses("lib.fresh") == {"2.0": "ok"}
    assert {result["version"] for result in outcome.with_status("broken")} == {"2.0"}
    kinds = {result["pin"].partition(":")[0] for result in outcome.with_status("broken")}
    assert kinds >= {
        "lib.lost",
        "keyword",
        "call",
        "default",
        "returns",
        "override",
        "anchor",
        "not-deprecated",
    }
