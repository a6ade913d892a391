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
        more = {}
        more["length"] = 1
        lib.Config(**more)  # keyword lib.Config.length
        from dataclasses import replace
        from functools import partial
        replace(config, length=1)  # keyword lib.Config.length
        partial(lib.Config, length=1)  # keyword lib.Config.length
        def g(moved: lib.Moved): ...  # moved lib.Moved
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
        class Decorated(Trainer):
            @traced
            def forward(self, x): ...  # override lib.Trainer.forward
            @traced
            def loss(self): ...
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
        re.compile(r"X \\* \\d", re.I).search(source)  # anchor lib.Trainer.loss
        if OLD not in source:  # anchor lib.Trainer.loss
            raise RuntimeError
        lib.Moved  # moved lib.Moved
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


HELPERS = """
import lib
V = Version(lib.__version__)
major, minor = map(int, lib.__version__.split(".")[:2])
def installed():
    try:
        return Version(version("lib"))
    except PackageNotFoundError:
        return Version("0")
def is_old():
    if installed() >= Version("2"):
        return False
    return True
def has_lost():
    try:
        from lib import lost
        return True
    except ImportError:
        return False
class Flags:
    OLD = V < Version("2")
try:
    import lib.extra
except ImportError:
    pass
"""


@pytest.mark.parametrize(
    "test",
    [
        "(V.major, V.minor) < (2, 0)",
        "major == 1 and minor < 5",
        "V in SpecifierSet('<2')",
        "SpecifierSet('>=1,<2').contains(lib.__version__)",
        "lib.__version__ in ['1.0', '1.1']",
        "Version(lib.__version__.split('+')[0]) <= Version('1.1')",
        "is_old()",
        "has_lost()",
        "Flags.OLD",
        "'lost' in dir(lib)",
    ],
)
def test_a_test_of_the_release_is_followed_both_ways(project, test):
    project.write({"code.py": f"{HELPERS}if {test}:\n lib.lost\n lib.fresh\nelse:\n lib.Moved\n lib.fresh"})
    report = project.run("scan", ".").json
    found = [(f["symbol"], f["versions"]) for f in report["findings"] + report["undecided"]]
    assert found == [("lib.fresh", ["1.0", "1.1"]), ("lib.Moved", ["2.0"])]


def test_a_break_under_a_test_that_cannot_be_followed_is_undecided_not_passed(project):
    project.write(
        {"code.py": "import lib\nif too_old(lib.__version__):\n raise ImportError\nlib.lost, lib.pad"}
    )
    outcome = project.run("scan", ".", "--strict")
    assert (outcome.status, outcome.json["findings"]) == (3, [])
    assert [(f["symbol"], f["versions"]) for f in outcome.json["undecided"]] == [("lib.lost", ["2.0"])]
    assert "code.py:4: uses:lib.lost fails in some releases" in project.run("check").stderr


def test_an_override_of_what_only_outsiders_call_is_no_break(project, index):
    base = "class Base:\n def merge(self): ...\n"
    index.publish("lib", "3.0", {"lib/__init__.py": base + "def run(layer): layer.merge()"})
    index.publish("lib", "4.0", {"lib/__init__.py": base})
    index.publish("lib", "5.0", {"lib/__init__.py": "class Base: ..."})
    project.write({"code.py": "import lib\nclass Mine(lib.Base):\n def merge(self): ..."})
    findings = project.run("scan", ".").json["findings"]
    assert [f["versions"] for f in findings if f["kind"] == "override"] == [["5.0"]]


def test_a_function_that_imports_a_newer_model_only_warns(project, index):
    files = {"transformers/__init__.py": "", "transformers/models/__init__.py": ""}
    index.publish("transformers", "4.57.0", files)
    index.publish("transformers", "5.0.0", files | {"transformers/models/zeta/modeling.py": "Block = 1"})
    project.write({"code.py": "def patch():\n from transformers.models.zeta.modeling import Block, Typo"})
    project.write({"typo.py": "def patch():\n from transformers.models.zeat.modeling import Block"})
    assert [(f["kind"], f["severity"], f["versions"]) for f in project.run("scan", ".").json["findings"]] == [
        ("model", "warning", ["4.57.0"]),
        ("removed", "error", ["5.0.0"]),
        ("removed", "error", ["4.57.0", "5.0.0"]),
    ]


def test_a_trainers_args_are_its_config_unless_the_project_adds_the_field(project, index):
    trainer = "class GRPOTrainer:\n def __init__(self, args): self.args = args\nclass GRPOConfig:\n "
    index.publish("trl", "0.27.0", {"trl/__init__.py": trainer + "length = 1"})
    index.publish("trl", "0.28.0", {"trl/__init__.py": trainer + "pass"})
    project.write(
        {"code.py": "import trl\nclass T(trl.GRPOTrainer):\n def f(self): self.args.length, self.args.own"}
    )
    findings = project.run("scan", ".").json["findings"]
    assert [(f["symbol"], f["versions"]) for f in findings] == [("trl.GRPOConfig.length", ["0.28.0"])]
    project.write({"config.py": "class Mixin:\n length: int = 2"})
    assert project.run("scan", ".").json["findings"] == []


@pytest.mark.parametrize(
    "source",
    [
        "if not hasattr(lib, 'lost'):\n lib.lost = print\ndef f():\n from lib import lost",
        "if lib.__version__ >= '2':\n from lib.extra import Moved\n lib.Moved = Moved",
        "def load(module):\n module.lost = print\nload(lib)\nlib.lost()",
        "assert lib.__version__ < '2'\nlib.lost",
        "@pytest.mark.skipif(lib.__version__ >= '2', reason='')\ndef test():\n lib.lost",
        "class A:\n def a(self): self.old = lib.__version__ < '2'\n def f(self): self.old and lib.lost",
        "from __future__ import annotations\ndef f(x: lib.Moved): ...",
        "options = {}\nif hasattr(lib, 'lost'):\n options['length'] = 1\nlib.Config(**options)",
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
        {"pyproject.toml": "[tool.poetry.group.train.dependencies]\nlib = '>=1.1 <2'"},
        {"requirements.txt": b"# caf\xe9\nlib==1.1"},
        {"setup.py": "print 'old'\nsetup(install_requires=['lib==1.1'])"},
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


def test_a_dependency_that_the_project_allows_is_checked(project, index):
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


def test_an_untracked_dependency_is_left_out_of_each_of_several_ranges(project, index):
    index.publish("peft", "0.17.0", {"peft/__init__.py": "from transformers import HybridCache"})
    index.publish("transformers", "4.57.0", {"transformers/__init__.py": "class HybridCache: ..."})
    index.publish("transformers", "3.0.0", {"transformers/__init__.py": ""})
    ranges = "[project.optional-dependencies]\na = ['transformers==4.57.0']\nb = ['transformers<4']"
    project.require("peft", config=ranges)
    project.write({"code.py": "import peft"})
    assert project.run("scan", ".").json["findings"] == []


@pytest.mark.parametrize(
    ("source", "lines"),
    [
        ("def f(): return {'length': 1}\nlib.Config(**f())", [3]),
        ("def f(x):\n if x: return {'length': 1}\n return {}\nlib.Config(**f(1))", []),
        ("def f(x):\n if x: return {'length': 1}\n return x\nlib.Config(**f(1))", []),
        ("def f(): return dict(**f())\nlib.Config(**f())", []),
        ("k = {}\nk.setdefault('length', 1)\nlib.Config(**k)", [4]),
        ("k = {}\nif hasattr(lib.Config, 'length'): k.setdefault('length', 1)\nlib.Config(**k)", []),
    ],
)
def test_a_spread_dict_gives_the_keywords_that_it_is_sure_to_hold(project, source, lines):
    project.write({"code.py": f"import lib\n{source}"})
    findings = project.run("scan", ".").json["findings"]
    assert [finding["line"] for finding in findings if finding["kind"] == "keyword"] == lines
