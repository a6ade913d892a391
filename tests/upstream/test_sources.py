"""Which sources a method relies on, and which edits change their digests."""

import ast
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from regraft.trainers import TRAINERS
from regraft.upstream.sources import HOOKS, called_methods, unvalidated, validated
from regraft.upstream.sources.closure import Class, Package
from regraft.upstream.sources.digests import digest

FILES = {
    "pkg/__init__.py": "if TYPE_CHECKING:\n    from .tools import *\n",
    "pkg/shim.py": "from .trainer import Trainer as _Trainer\nclass Trainer(_Trainer):\n    pass\n",
    "pkg/base.py": """
from other import Foreign
class Base(Foreign):
    def step(self):
        return 'inherited'
""",
    "pkg/tools.py": """
SIZES = {'a': 1}
SIZES['b'] = 2
def timed(function):
    return 'decorator', ProfilingContext()
class ProfilingContext:
    def __enter__(self):
        return 'entered'
    def _log_metrics(self, duration):
        return 'backends', unused()
def starred():
    return 'starred' + SIZES
def late():
    return 'late'
def add_head(model):
    return 'head'
def unused():
    return 'unused'
class Held:
    def __call__(self):
        return 'held' + self.log
class Annotation:
    'annotation'
    x = 'annotation'
""",
    "pkg/trainer.py": """
from other import gather
from . import starred, tools
from .base import Base
from .tools import Annotation, Held, add_head
DEFAULT = 'default'
class Trainer(Base):
    limit = 'limit'
    def __init__(self):
        self.held = Held()
        self.name = 'name'
        self.count = 'count'
        if 'condition':
            add_head('argument')
    @tools.timed
    def loss(self, x: Annotation = DEFAULT):
        from .tools import late
        self.count += 1
        self.held(starred(), gather, self.limit, super().step(), self.batch(), self.foreign_method())
        return getattr(self, 'named')(), Trainer.static(), type(self).typed
    def named(self):
        return 'by name'
    def static():
        return 'by class'
    def typed(self):
        return 'by type'
    def batch(self):
        return 'batch', self.rewards()
    def rewards(self):
        return 'rewards'
    def log(self):
        return 'log'
""",
}
GRPO = TRAINERS["grpo"].target


def found(old="", new=""):
    files = {path: text.replace(old, new) for path, text in FILES.items()}
    assert not old or files != FILES
    cls = Class(Package(files.get), "pkg.shim.Trainer")
    return validated.digests(cls.closure(("loss", "add_head()", "hook"), ("batch", HOOKS)))


@pytest.mark.parametrize(
    ("old", "new", "name"),
    [
        ("'inherited'", "0", "Trainer.step"),
        ("'decorator'", "0", "timed"),
        ("'entered'", "0", "ProfilingContext"),
        ("'starred'", "0", "starred"),
        ("= 2", "= 3", "SIZES"),
        ("'late'", "0", "late"),
        ("'head'", "0", "add_head"),
        ("'held'", "0", "Held"),
        ("'default'", "0", "DEFAULT"),
        ("'limit'", "0", "Trainer.limit"),
        ("'by name'", "0", "Trainer.named"),
        ("'by class'", "0", "Trainer.static"),
        ("'by type'", "0", "Trainer.typed"),
        ("'batch',", "0,", "Trainer.batch"),
        ("'count'", "0", "Trainer's assignments to count"),
        ("'argument'", "0", "Trainer's calls of add_head"),
        ("'condition'", "0", "Trainer's calls of add_head"),
        ("'name'", "weight.register_hook(clip)", "hooks and callbacks"),
        ("return 'unused'", "model.forward = noisy", "hooks and callbacks"),
        ("return 'unused'", "setattr(model, 'generate', cached)", "hooks and callbacks"),
        ("x = 'annotation'", "def on_substep_end(self): clip()", "hooks and callbacks"),
        ("def log(", "def hook(", "Trainer.hook"),
        ("def log(", "def foreign_method(", "Trainer.foreign_method"),
        ("def log(", "def __getattr__(", "Trainer.__getattr__"),
        ("def typed(", "def gone(", "Trainer.typed"),
        ("from . import starred, tools", "from . import tools\nfrom other import starred", "starred"),
    ],
)
def test_an_edit_of_what_is_relied_on_is_named(old, new, name):
    assert validated.compare(found(old, new), {"1": found()}) == validated.Comparison("1", (name,))


def test_a_call_on_super_does_not_reach_the_classs_own_method():
    def reached(owner):
        return {name for name, digest in found("self.foreign_method()", f"{owner}.log()") if digest}

    assert reached("self") - reached("super()") == {"Trainer.log"}


def test_so_is_a_method_that_the_class_replaces_on_self():
    assert "Trainer.named" in validated.differing(found("self.name =", "self.named ="), found())


@pytest.mark.parametrize("old", ["'unused'", "'annotation'", "'rewards'", "'log'", "'name'", "'backends'"])
def test_an_edit_of_anything_else_is_not(old):
    assert found(old, "0") == found()


def test_nor_is_a_mere_mention_of_hooks():
    assert found("'unused'", "model.forward(x), 'register_hook'  # on_substep_end") == found()


def of(code):
    return digest(ast.parse(code).body)


def test_only_what_runs_counts():
    plain = "def f(a, b=1):\n    c = g(a, f'{a:>3} x y', 'z')\n    return c"
    dressed = '''def f(a: int, b: "int" = 0x1,) -> T:
        """Words."""
        d: int  # more words
        c: int = (g(a,
            f"{a:>3} x" " y", f"z"))
        pass
        return c'''
    assert of(plain) == of(dressed) == "1b0a2b1b3809"  # on every version of Python
    edits = [("b=1", "b=1.0"), ("b=1", "b=True"), ("a, b", "a, *, b"), (">3", ">4"), ("def", "@d\ndef")]
    assert len({of(plain), *(of(plain.replace(*edit)) for edit in edits)}) == len(edits) + 1
    assert of("def f(*, a): ...") != of("def f(*, a=None): ...")
    assert of("{**a, b: c}") != of("{b: a, **c}")
    assert of("if a:\n b\nc") != of("if a:\n b\n c")
    assert of("class A:\n x: int = 1") != of("class A:\n x = 1")


def test_the_wording_of_a_message_does_not_count_but_what_it_computes_does():
    for says in ("raise ValueError({})", "logger.warning({})", "warnings.warn({}, FutureWarning)"):
        assert of(says.format("'one'")) == of(says.format("'other'"))
        assert of(says.format("f'one {a}'")) == of(says.format("f'{a} other'"))
        assert of(says.format("f'one {a}'")) != of(says.format("f'one {a.logits}'"))
    assert of("raise KeyError('a')") != of("raise ValueError('a')")
    assert of("warnings.simplefilter('error')") != of("warnings.simplefilter('ignore')")


def test_bodies_of_two_releases_are_not_trusted_together():
    releases = {"1": frozenset({("a", "1"), ("b", "1"), ("c", "1")})}
    releases["2"] = frozenset({("a", "2"), ("b", "2"), ("c", "2")})
    mixed = frozenset({("a", "1"), ("b", "1"), ("c", "2")})
    assert validated.compare(mixed, releases) == validated.Comparison("1", ("c",))
    assert validated.compare(mixed, {}) == validated.Comparison(None, ("a", "b", "c"))


@pytest.mark.parametrize("spec", TRAINERS.values(), ids=TRAINERS)
def test_the_installed_release_was_trained(spec):
    assert not any(
        unvalidated(spec.target, optimization.methods, optimization.alone)
        for optimization in spec.optimizations
    )


def test_the_installed_files_are_read_not_the_version(tmp_path):
    shutil.copytree(Path(importlib.util.find_spec("trl").origin).parent, tmp_path / "trl")
    file = tmp_path / "trl/trainer/grpo_trainer.py"
    call = "return self._compute_loss(model, inputs)"
    file.write_text(file.read_text().replace(call, f"{call} * 2"), "utf-8-sig", newline="\r\n")
    script = f"""
import os, sys
from regraft.upstream.sources import unvalidated
found = unvalidated({GRPO!r}, ("compute_loss",)), unvalidated({GRPO!r}, ("_compute_loss",))
print(*found, "trl" in sys.modules)
os.environ["REGRAFT_TRUST_UNTRAINED"] = "1"
print(unvalidated({GRPO!r}, ("compute_loss",)))"""
    variables = {name: value for name, value in os.environ.items() if not name.startswith("REGRAFT_")}
    said = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=variables, text=True)
    assert said == "('GRPOTrainer.compute_loss',) () False\n()\n"


def test_called_methods_are_methods_up_to_the_stops():
    batch = "_generate_and_score_completions"
    reached = called_methods(GRPO, ("training_step", "_prepare_inputs", "compute_loss"), (batch,))
    assert {"training_step", "_compute_loss", "get_high_entropy_mask"} <= reached
    assert not {batch, "_calculate_rewards", "model", "beta", "log"} & reached
    assert {batch, "_calculate_rewards"} <= called_methods(GRPO, ("_prepare_inputs",), ())
    assert called_methods(GRPO, (batch,), (batch,)) == {batch}
