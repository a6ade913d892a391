import json
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from compat.index_server import as_bytes
from regraft_compat.claims.open_keywords import is_looked_for
from regraft_compat.sources.cache import Cache
from regraft_compat.sources.files import LoadedFiles
from regraft_compat.symbols.answers import presence
from regraft_compat.symbols.classes import lineage
from regraft_compat.symbols.fact_store import FactStore
from regraft_compat.symbols.resolver import Resolver
from regraft_compat.symbols.signatures import signature_of

LAZY = "import sys\nfrom .lazy import _LazyModule, define_import_structure\n"
TABLE = (
    LAZY + "_import_structure = {'a': ['X']}\n%s\n"
    "sys.modules[__name__] = _LazyModule(__name__, '', _import_structure)"
)
OPTIONAL = """
try:
    if not is_%s_available(): raise Missing()
except Missing: pass
else: _import_structure['a'] += ['Y']"""
DISCOVER = LAZY + "sys.modules[__name__] = _LazyModule(__name__, '', define_import_structure(__file__))"
GETATTR = """
T = {'X': '.a:X'}
def __getattr__(name):
    if name in T: return load(T[name])
    raise AttributeError(name)"""
SHARED = {
    "p/a.py": "class X:\n def m(self): ...\nclass Y: ...\n_hidden = 1",
    "p/listed.py": "__all__ = ['L']\nL = M = 1",
    "p/lazy.py": "class _LazyModule: ...",
    "p/models/zeta/modeling.py": "class Q: ...\nclass R: ...\n__all__ = [\n    'Q',  # 'R'\n]",
    "p/fast.pyi": "size: int",
    "q/__init__.py": "class Base:\n def __init__(self): self.ready = 1\n def inherited(self): ...",
}


@pytest.fixture(scope="module")
def resolver_for(tmp_path_factory):
    library = FactStore(Cache(tmp_path_factory.mktemp("cache"), pytest.fail))

    def build(source, **more):
        contents = SHARED | {"p/__init__.py": source} | {f"p/{name}.py": text for name, text in more.items()}
        files = LoadedFiles({path: as_bytes(content) for path, content in contents.items()}, [])
        return Resolver(library, lambda module: files if module in ("p", "q") else None)

    return build


@pytest.mark.parametrize(
    ("source", "name", "expected"),
    [
        ("from .a import X as Z", "Z.m", True),
        ("from .a import Gone", "Gone", False),
        ("from . import a", "a.X", True),
        ("from .a import *", "X", True),
        ("from .a import *", "_hidden", False),
        ("from .listed import *", "L", True),
        ("from .listed import *", "M", False),
        ("from numpy import *", "X", None),
        ("if c:\n from .a import *\nelse:\n from .a import *", "X", True),
        ("# def f(): ...\n'''class f: ...'''", "f", False),
        ("if TYPE_CHECKING:\n from .a import X", "X", False),
        ("if not typing.TYPE_CHECKING:\n from .a import X", "X", True),
        ("if __name__ == '__main__':\n x = 1", "x", False),
        ("x: int", "x", False),
        ("x = 1\ndel x", "x", False),
        ("def f():\n x = 1", "x", False),
        ("(x, *y), z = t", "y", True),
        ("if c:\n x = 1", "x", None),
        ("if c:\n x = 1\nelse:\n x = 2", "x", True),
        ("if c:\n x = 1\nelse:\n raise ImportError", "x", True),
        ("if sys.version_info < (3, 0):\n x = 1", "x", False),
        ("try:\n from .a import Gone as Z\nexcept ImportError:\n from .a import X as Z", "Z.m", True),
        ("try:\n import numpy\nexcept ImportError:\n pass", "numpy", None),
        ("if c:\n from .a import X as Z\nelse:\n from .a import Y as Z", "Z.m", None),
        ("for n in names: globals()[n] = 1", "x", None),
        (TABLE % "", "X.m", True),
        (TABLE % "if TYPE_CHECKING:\n from .a import Y", "Y", False),
        (TABLE % "Y = 1", "Y", False),
        (TABLE % "_import_structure['a'].append('Gone')", "Gone", False),
        (TABLE % "_import_structure['a'].extend(['Y'])", "Y", True),
        (TABLE % "_import_structure['a'].extend(more())", "Y", None),
        (TABLE % (OPTIONAL % "torch"), "Y", True),
        (TABLE % (OPTIONAL % "diffusers"), "Y", None),
        (DISCOVER, "Q", True),
        (DISCOVER, "R", False),
        (GETATTR, "X.m", True),
        (GETATTR, "Y", False),
        (
            "def __getattr__(n):\n if n == 'X': raise AttributeError('gone')\n raise AttributeError(n)",
            "X",
            False,
        ),
        ("def __getattr__(name): return compute(name)", "Y", None),
        ("", "fast.size", True),
        ("import q\nclass C(q.Base): ...", "C.inherited", True),
        ("import q\nclass C(q.Base): ...", "C.ready", True),
        ("import q\nclass C(q.Base): ...", "C.gone", False),
        ("from q import Base\nclass Base(Base): ...", "Base.inherited", True),
        ("import numpy\nclass C(numpy.ndarray): ...", "C.gone", None),
        ("from collections import OrderedDict\nclass C(OrderedDict): ...", "C.keys", True),
        ("from abc import ABC\nclass C(ABC): ...", "C.gone", False),
        ("class C:\n def __getattr__(self, n): ...", "C.any", None),
        ("class C:\n def later(self): self.x = 1", "C.x", None),
        ("class M(type):\n x = 1\nclass B(metaclass=M): ...\nclass C(B): ...", "C.x", True),
        ("class M(type):\n x = 1\nclass C(metaclass=M): ...", "C.y", False),
        ("import numpy\nclass C(metaclass=numpy.Meta): ...", "C.y", None),
        ("class C: ...\nC.x = 1", "C.x", True),
        ("@dataclass\nclass C:\n x: int", "C.x", True),
        ("x = make()", "x.y", None),
        ("from p import x", "x", False),
        ("def broken(:", "x", None),
    ],
)
def test_a_name_resolves_as_in_python(resolver_for, source, name, expected):
    assert presence(resolver_for(source).resolve(f"p.{name}")) is expected


@pytest.mark.parametrize(
    "content",
    [
        "\ufeffdef café(x='é'): ...\n".encode(),
        "# one\r\ndef café(x='é'):\r\n    ...\r\n".encode(),
        "# coding: latin-1\ndef café(x='é'): ...\n".encode("latin-1"),
    ],
    ids=["bom", "crlf", "latin-1"],
)
def test_encodings_read_as_clean_files_do(resolver_for, content):
    resolver = resolver_for(content)
    assert str(signature_of(resolver, resolver.resolve("p.café"))) == "(x='é')"


def test_a_keyword_is_read_if_the_class_has_it_in_a_table(resolver_for):
    resolver = resolver_for("""
ELSEWHERE = ["other"]
class Base:
    SPECIAL = ["unk_token"]
    def __init__(self, **kwargs):
        self.tokens = {key: kwargs[key] for key in kwargs if key in self.SPECIAL}
class Fast(Base):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
""")
    assert is_looked_for(resolver, resolver.resolve("p.Fast"), "unk_token")
    assert not is_looked_for(resolver, resolver.resolve("p.Fast"), "other")


def test_a_constructor_is_assembled_from_dataclass_bases_and_through_shims(resolver_for):
    resolver = resolver_for(
        """
        @dataclass
        class Base:
            a: int
            b: float = field(default=0.5)
            hidden: int = field(default=0, init=False)
            shared: ClassVar[int] = 1
        @dataclass
        class Config(Base):
            c: list = field(default_factory=list)
            b: float = 0.25
        class Shim(Config):
            def __init__(self, *args, **kwargs):
                super().__init__(*args, **kwargs)
        """
    )
    assert str(signature_of(resolver, resolver.resolve("p.Shim"))) == "(a, b=0.25, c=list())"


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.lists(st.integers(0, 5), unique=True, max_size=3), min_size=2, max_size=7))
def test_base_classes_come_in_pythons_order(resolver_for, choices):
    namespace, source = {}, ""
    for number, bases in enumerate(choices):
        line = f"class C{number}({', '.join(f'C{base}' for base in bases if base < number)}): ...\n"
        try:
            exec(line, namespace)
        except TypeError:
            exec(line := f"class C{number}: ...\n", namespace)
        source += line
    resolver, last = resolver_for(source), f"C{len(choices) - 1}"
    order = [cls.name for cls in lineage(resolver, resolver.resolve(f"p.{last}"))]
    assert order == [f"p.{cls.__name__}" for cls in namespace[last].__mro__[:-1]]


NAMES = st.sampled_from(["u", "v", "_w"])
SIMPLE = st.builds(
    str.format,
    st.sampled_from(
        ["{0} = 1", "{0}: int", "def {0}(): ...", "# {0} = 1", "{0} = 1; del {0}", "class {0}: {1} = 1"]
    ),
    NAMES,
    NAMES,
)
TESTS = st.sampled_from(["TYPE_CHECKING", "not TYPE_CHECKING", "flag", "not flag", "flag and False"])


def indented(lines):
    return "".join(f" {line}\n" for line in "\n".join([*lines, "pass"]).split("\n"))


STATEMENTS = st.recursive(
    SIMPLE,
    lambda inner: st.builds(
        lambda test, body, other: f"if {test}:\n{indented(body)}else:\n{indented(other)}",
        TESTS,
        st.lists(inner, max_size=2),
        st.lists(inner, max_size=2),
    ),
    max_leaves=6,
)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(STATEMENTS, max_size=4), st.booleans())
def test_no_answer_contradicts_running_the_module(resolver_for, statements, starred):
    source = "\n".join(statements)
    resolver = resolver_for("from .inner import *", inner=source) if starred else resolver_for(source)
    for flag in (True, False):
        exec(source, namespace := {"flag": flag, "TYPE_CHECKING": False})
        for name in ("u", "v", "_w"):
            answer = presence(resolver.resolve(f"p.{name}"))
            truth = name in namespace and not (starred and name == "_w")
            assert answer is truth or (answer is None and "flag" in source)


def test_the_harness_imports_no_training_library():
    program = "import json, sys, regraft_compat.cli.scan; print(json.dumps([*sys.modules]))"
    loaded = json.loads(subprocess.check_output([sys.executable, "-c", program]))
    assert not {"torch", "trl", "transformers"} & set(loaded)
