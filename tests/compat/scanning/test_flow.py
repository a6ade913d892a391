"""What a scan follows through functions, tables and results. Each case marks its findings in comments."""

import re

import pytest

from compat import upstream
from compat.index_server import as_bytes

MARK = re.compile(r"# (\w+) (\S+)$")


@pytest.fixture(autouse=True)
def _published(project, index):
    upstream.publish(index)
    project.require("lib", config=upstream.TRACKED)


def finds_what_is_marked(project, files, *flags):
    files = {"code.py": files} if isinstance(files, str) else files
    project.write(files)
    marked = [
        (name, number, *mark.groups())
        for name, source in sorted(files.items())
        for number, line in enumerate(as_bytes(source).decode().splitlines(), 1)
        if (mark := MARK.search(line))
    ]
    outcome = project.run("scan", ".", *flags)
    assert [(f["file"], f["line"], f["kind"], f["symbol"]) for f in outcome.json["findings"]] == marked
    return outcome


FOLLOWED = {
    "objects through functions": """
        import lib
        def make():
            return lib.Trainer.from_pretrained("x")  # removed lib.Trainer.from_pretrained
        def show(verbose, config):
            print(config.length)  # removed lib.Config.length
        def step(trainer):
            trainer.forward(1)  # removed lib.Trainer.forward
        def other(config):
            config.length
        show(True, config=lib.Config(1))
        step(make())
        other(elsewhere())
        class Job:
            def __init__(self):
                self.config = lib.Config(1)
            def run(self):
                self.config.length  # removed lib.Config.length
    """,
    "keywords through kwargs": """
        import lib
        def inner(**kwargs):
            return lib.Config(1, **kwargs)
        def outer(name, **kwargs):
            kwargs.pop("verbose", None)
            return inner(**{"extra": 1, **kwargs}) if name else inner(**kwargs)  # keyword lib.Config.extra
        outer("a", verbose=True, length=2)  # keyword lib.Config.length
        class Mine(lib.Config):
            def __init__(self, own=1, **kwargs):
                super().__init__(**kwargs)
        Mine(own=2, length=2)  # keyword lib.Config.length
        def filtered(**kwargs):
            for name in [*kwargs]:
                del kwargs[name]
            lib.Config(**kwargs)
        filtered(length=2)
        def renamed(**kwargs):
            if "length" in kwargs:
                kwargs["beta"] = kwargs.pop("length")
            lib.Config(**kwargs)
        renamed(length=2)
        exec("from lib import lost")  # removed lib.lost
    """,
    "anchors through helpers": """
        import inspect, re, lib
        def swap(text, old, new):
            if old not in text:
                raise ValueError(old)
            return text.replace(old, new)
        def read(function):
            return inspect.getsource(function)
        def patch(cls, name, pattern):
            re.sub(pattern, "", read(getattr(cls, name)), count=1)
        text = swap(read(lib.Trainer.loss), "return", "yield")
        swap(text, "x * " + "2", "")  # anchor lib.Trainer.loss
        patch(lib.Trainer, "score", r"return x, x\\b")  # anchor lib.Trainer.score
        swap("any other text", "x * 2", "")
    """,
    "anchors in tables": """
        import inspect, lib
        EDITS = {
            "loss": [
                ("return", "yield"),
                ("x * 2", "x"),  # anchor lib.Trainer.loss
                ("in no release", ""),
            ],
            "train": [("self.log()", "")],  # anchor lib.Trainer.train
        }
        for name, edits in EDITS.items():
            text = inspect.getsource(getattr(lib.Trainer, name))
            for old, new in edits:
                text = text.replace(old, new)
    """,
    "anchors in registries": """
        import inspect, lib
        EDITS, BY_NAME = [], {}
        def register(edit):
            EDITS.append(edit)
            return edit
        def only_for(name):
            def file(edit):
                BY_NAME[name] = edit
                return edit
            return file
        @register
        def halve(text):
            return text.replace("x * 2", "x")  # anchor lib.Trainer.loss
        @only_for("train")
        def quiet(text):
            return text.replace("self.log()", "")  # anchor lib.Trainer.train
        def apply():
            for edit in EDITS:
                edit(inspect.getsource(lib.Trainer.loss))
            for name, edit in BY_NAME.items():
                edit(inspect.getsource(getattr(lib.Trainer, name)))
    """,
    "guards that leave a way in": """
        import lib, sys
        def old():
            lib.lost()  # removed lib.lost
        def registered():
            lib.lost()  # removed lib.lost
        def main():
            lib.lost()  # removed lib.lost
        if hasattr(lib, "lost"):
            old(), registered()
        old()
        CALLBACKS.append(registered)
        try:
            main()
        except Exception:
            sys.exit(1)
        try:
            lib.Config(1, length=1)
        except TypeError:
            lib.pad(1)  # required lib.pad
    """,
}


@pytest.mark.parametrize("source", FOLLOWED.values(), ids=FOLLOWED)
def test_a_break_is_found_where_it_is_written(project, source):
    assert finds_what_is_marked(project, source).status == 1


GUARDED = [
    "def f():\n before = lib.Trainer.__dict__.get('forward')\n"
    " if before is None:\n  return\n lib.Trainer.forward = 1",
    "if vars(lib).get('lost'):\n lib.lost()",
    "if inspect.signature(lib.Config).parameters.get('length'):\n lib.Config(1, length=1)",
    "if 'side' in lib.pad.__code__.co_varnames:\n lib.pad(1, side=2)",
    "if all(hasattr(lib, name) for name in ('pad', 'lost')):\n lib.lost()",
    "if callable(getattr(lib, 'lost', None)):\n lib.lost()",
    "def a():\n from lib import lost\ndef b():\n a()\nif hasattr(lib, 'lost'):\n b()",
    "def a():\n lib.lost()\ndef b():\n if lib.__version__ >= '2':\n  return\n a()",
    "class A:\n def f(self):\n  lib.lost()\nif lib.__version__ < '2':\n A().f()",
    "class A:\n def _f(self):\n  lib.lost()\n def g(self):\n  if lib.__version__ < '2':\n   self._f()",
    "def a():\n from lib import lost\ndef b():\n a()\ntry:\n b()\nexcept ImportError:\n pass",
    "def a():\n lib.lost()\ntry:\n a()\nexcept AttributeError:\n pass",
    "try:\n lib.pad(1, side=2)\nexcept TypeError:\n lib.pad(1)",
    "def f():\n try:\n  lib.pad(1)\n except TypeError as e:\n"
    "  if 'side' in str(e):\n   return lib.pad(1, 2)\n  raise",
    "def f():\n try:\n  old = lib.Trainer.forward\n except AttributeError:\n  return\n"
    " lib.Trainer.forward = old",
    "try:\n from other import Base\nexcept ImportError:\n Base = lib.Trainer\n"
    "class A(Base):\n def __init__(self):\n  super().__init__(1, speed=2)",
    "lib.lost = print\nlib.fresh = print",
    "sys.modules['lib'].lost = print\nfrom lib import lost",
    "def off():\n return None\nlib.lost = off",
    "def a():\n lib.lost()\nprint(a.__doc__)\nif hasattr(lib, 'lost'):\n a()",
    "def f():\n if 'nowhere' not in inspect.getsource(lib.pad):\n  return",
]


def test_ordinary_guards_raise_no_alarm(project):
    for source in GUARDED:
        project.write({"code.py": f"import inspect, lib\n{source}"})
        outcome = project.run("scan", ".")
        assert (outcome.json["findings"], outcome.status) == ([], 0), source


def test_a_guard_reaches_into_another_file_unless_the_name_is_exported(project):
    files = {
        "app/__init__.py": "from .calls import exported\nif TYPE_CHECKING:\n from . import lazy",
        "app/lazy.py": "from lib import lost  # removed lib.lost",
        "app/script.py": "from lib import lost  # removed lib.lost\nif __name__ == '__main__':\n pass",
        "app/calls.py": """
            import lib
            def private():
                lib.lost()
            def exported():
                lib.lost()  # removed lib.lost
            def build(**options):
                lib.Config(1, **options)
        """,
        "app/legacy.py": "from lib import lost",
        "app/main.py": """
            import lib
            from app import calls
            if lib.__version__ < "2":
                from . import legacy, script
                calls.private(), calls.exported()
            calls.build(length=1)  # keyword lib.Config.length
        """,
    }
    finds_what_is_marked(project, files)


def test_a_name_that_comes_later_only_warns_where_the_code_may_not_need_it(project):
    source = """
        import lib
        def _fast():
            lib.fresh()  # newer lib.fresh
        def run(options):
            if options.fast:
                _fast()
        lib.Trainer._score = print  # newer lib.Trainer._score
    """
    assert finds_what_is_marked(project, source).status == 0
    project.require("lib<2", config=upstream.TRACKED)  # now no allowed release has it
    assert project.run("scan", ".").status == 1
    project.require("lib", config=upstream.TRACKED)
    project.write({"code.py": "import lib\ndef main():\n lib.fresh()\nif __name__ == '__main__':\n main()"})
    assert project.run("scan", ".").status == 1


REWRITERS = {
    "edits.py": """
        from collections import defaultdict
        EDITS = defaultdict(list)
        def halve(name, text):
            if name not in ("loss", "other"):
                return text
            text = text.replace("self.log()", "")
            return text.replace("x * 2", "x")  # KIND lib.Trainer.loss
        EDITS["Trainer"].append(halve)
        EDITS["no such class"].append(halve)
    """,
    "patch.py": """
        import inspect, lib
        from edits import EDITS
        for cls in dir(lib):
            for name in dir(eval(f"lib.{cls}")):
                for edit in EDITS[cls]:
                    edit(name, inspect.getsource(eval(f"lib.{cls}.{name}")))
    """,
}


@pytest.mark.parametrize(
    ("requirement", "flags", "kind"),
    [("lib", [], "anchor"), ("lib<=2.0", [], "skipped"), ("lib<2", ["--against", "lib=2.0"], "anchor")],
)
def test_a_rewriter_is_tied_to_the_names_that_it_is_filed_under(project, requirement, flags, kind):
    project.require(requirement, config=upstream.TRACKED)
    files = {name: source.replace("KIND", kind) for name, source in REWRITERS.items()}
    assert finds_what_is_marked(project, files, *flags).status == (kind == "anchor")


def test_what_is_followed_can_be_pinned(project):
    project.write(REWRITERS)
    project.run("scan", ".", "--write-pins")
    assert project.run("check").statuses("loose-anchor:lib.Trainer.loss") == {
        "1.0": "ok",
        "1.1": "ok",
        "2.0": "broken",
    }


def test_calls_that_multiply_are_cut_short(project):
    rows = ", ".join(f"('x * {n}', '')" for n in range(100))
    loops = "".join(f"{' ' * depth}for old{depth}, _ in ROWS:\n" for depth in range(5))
    source = f"import inspect, lib\nROWS = [{rows}]\ntext = inspect.getsource(lib.Trainer.loss)\n"
    project.write({"code.py": f"{source}{loops}     text.replace(old4, '')"})
    assert [f["kind"] for f in project.run("scan", ".").json["findings"]] == ["anchor"]


def test_a_lazy_import_of_a_later_name_is_a_warning_and_a_placeholder_is_no_patch(project):
    source = """
        import lib
        def load():
            from lib import fresh  # newer lib.fresh
            from lib import lost  # removed lib.lost
        def mend():
            lib.Trainer.forward = None
    """
    finds_what_is_marked(project, source)


def test_keywords_that_a_helper_filters_by_the_signature_are_not_passed_on(project):
    source = """
        import inspect, lib
        def tolerant(cls, **kwargs):
            try:
                accepted = inspect.signature(cls).parameters
            except ValueError:
                return cls(**kwargs)
            return cls(**{name: value for name, value in kwargs.items() if name in accepted})
        def plain(cls, **kwargs):
            print(inspect.signature(cls))
            return cls(**kwargs)
        tolerant(lib.Config, length=1)
        plain(lib.Config, length=1)  # keyword lib.Config.length
    """
    finds_what_is_marked(project, source)


def test_a_fallback_is_no_error_where_the_first_choice_works(project):
    source = """
        try:
            from lib import Config, Trainer, dataclass, pad, warnings
            make = Trainer
        except ImportError:
            make = None
        try:
            make(model=1)
        except TypeError:
            make()
    """
    finds_what_is_marked(project, source)


def test_keywords_that_unsloth_adds_to_trl_are_undecided(project, index):
    source = "class SFTTrainer:\n def __init__(self, model): ...\nclass SFTConfig:\n def __init__(self): ..."
    index.publish("trl", "1.0.0", {"trl/__init__.py": source})
    project.require("trl")
    files = {
        "plain.py": "import trl\ntrl.SFTTrainer(1, tokenizer=2)  # keyword trl.SFTTrainer.tokenizer",
        "wrapped.py": """
            from unsloth import FastLanguageModel
            import trl
            trl.SFTTrainer(model=1, tokenizer=2)
            trl.SFTConfig(max_seq_length=8)
            trl.SFTConfig(other=8)  # keyword trl.SFTConfig.other
        """,
    }
    undecided = finds_what_is_marked(project, files).json["undecided"]
    assert [each["symbol"] for each in undecided] == [
        "trl.SFTTrainer.tokenizer",
        "trl.SFTConfig.max_seq_length",
    ]


@pytest.mark.parametrize("flags", [(), ("--against", "lib=2.0")])
def test_a_call_that_no_release_takes_is_on_an_object_of_another_class(project, flags):
    source = """
        import lib
        class Server:
            def load(self):
                self.model = lib.Trainer(1)
            def load_another(self):
                self.model = elsewhere()
            def answer(self):
                self.model.log(text=1)  # unconfirmed lib.Trainer.log.text
                self.model.score()  # unconfirmed lib.Trainer.score
                self.model.loss(1)  # required lib.Trainer.loss
        lib.Trainer(1, text=1)  # keyword lib.Trainer.text
    """
    finds_what_is_marked(project, source, *flags)
