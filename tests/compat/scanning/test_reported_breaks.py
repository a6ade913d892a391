"""Kinds of break from public reports, each shown to fire and to stay quiet."""

import json

import pytest

from compat.scanning.test_flow import finds_what_is_marked

OLD = """
NAMES = ["a"]
class Model:
    tied = skipped = either = converted = None
    width: int = 1
    def order(self): ...
    def collate(self): ...
    def load(self):
        return self.order(), self.collate(), [*self.tied], [*self.skipped]
    def attach(self):
        from peft import Config
"""
NEW = """
NAMES = {"a"}
class Model:
    tied = skipped = either = converted = None
    def order(self, data=None): ...
    def collate(self, data=None): ...
    def _load(self, data, how):
        return how(data)
    def load(self):
        tied = self.tied
        self.converted = set(self.converted or [])
        self.converted.update(tied)
        if isinstance(self.either, dict):
            self.either.keys()
        return self._load([], how=self.order), self._load([], self.collate), tied.keys(), [*self.skipped]
    def attach(self):
        from peft import Config, later
"""
CASES = {
    "callbacks": """
        from transformers import Model
        class Mine(Model):
            def order(self): ...  # override transformers.Model.order
            def collate(self, data=None): ...
    """,
    "containers": """
        from transformers import NAMES, Model
        class Mine(Model):
            tied = ["head"]  # container transformers.Model.tied
            skipped = ["head"]
            either = ["head"]
            own = converted = ["head"]
        class Mended(Model):
            tied = {"head": "embedding"}
            def reset(self):
                self.tied = []  # container transformers.Model.tied
        NAMES.append("b")  # container transformers.NAMES
    """,
    "annotations": """
        from typing import TYPE_CHECKING, Optional
        if TYPE_CHECKING:
            from transformers import Model
        def f(a: "Model", b: Optional["Model"], c: "Model | None", d: "list[Model]", e: "not a type"):
            a.width  # removed transformers.Model.width
            b.width  # removed transformers.Model.width
            c.width  # removed transformers.Model.width
            d.width, e.width
            made: "Model" = make()
            made.width  # removed transformers.Model.width
        def load() -> "Model": ...
        load().width  # removed transformers.Model.width
        class Holder:
            model: "Model"
            def size(self):
                return self.model.width  # removed transformers.Model.width
    """,
    "vllm serve": {
        "serve.sh": """
            vllm serve base --max_model_len 8 --no-enable-cache --po 1 --from-a-plug-in --config a.yaml
            vllm serve base --disable-log  # keyword vllm.serve.disable_log
            python -m vllm.entrypoints.openai.api_server --disable-log  # keyword vllm.serve.disable_log
        """,
        "a.yaml": "port: 1\ndisable-log: true  # keyword vllm.serve.disable_log",
    },
}


@pytest.fixture(autouse=True)
def _published(project, index):
    for version, source in {"4.57.0": OLD, "5.0.0": NEW}.items():
        index.publish("transformers", version, {"transformers/__init__.py": source})
    for version, flags in {"0.16.0": ["--disable-log"], "0.17.0": []}.items():
        engine = "\n".join(f"p.add_argument({f!r})" for f in ["--max-model-len", "--enable-cache", *flags])
        front = "class FrontendArgs:\n    port: int = 0"
        files = {"vllm/engine/arg_utils.py": engine, "vllm/entrypoints/openai/cli_args.py": front}
        index.publish("vllm", version, files | {"vllm/__init__.py": ""})
    for version, source in {"0.18.0": "Config = 1", "0.19.0": "Config = later = 1"}.items():
        index.publish("peft", version, {"peft/__init__.py": source})
    project.require("transformers", "vllm")


@pytest.mark.parametrize("source", CASES.values(), ids=CASES)
def test_exactly_the_marked_lines_are_found(project, source):
    findings = finds_what_is_marked(project, source).json["findings"]
    assert {version for finding in findings for version in finding["versions"]} <= {"5.0.0", "0.17.0"}
    project.run("scan", ".", "--write-pins")
    assert project.run("check").status == 1


@pytest.mark.parametrize(
    ("peft", "options", "broken"),
    [
        ("peft==0.18.0", (), ["5.0.0"]),
        ("peft==0.19.0", (), None),
        ("peft==0.19.0", ("--against", "peft=0.18.0"), ["0.18.0"]),
        ("other", (), None),
    ],
)
def test_what_a_method_of_transformers_imports_from_peft(project, peft, options, broken):
    project.require("transformers", peft)
    project.write({"code.py": "import transformers\ntransformers.Model().attach()"})
    findings = project.run("scan", ".", *options).json["findings"]
    assert [(f["kind"], f["line"], f["versions"]) for f in findings] == [("companion", 2, broken)] * bool(
        broken
    )


def test_a_cell_that_its_editor_marks_is_read_in_that_language(project):
    cells = {
        "shellscript": "tar xf a\nvllm serve base --disable-log",
        "sql": "select * from a",
        "python": "a = 1",
    }
    book = [
        {"cell_type": "code", "metadata": {"vscode": {"languageId": k}}, "source": v}
        for k, v in cells.items()
    ]
    project.write({"a.ipynb": json.dumps({"cells": book})})
    report = project.run("scan", ".").json
    assert ([(f["cell"], f["line"]) for f in report["findings"]], report["errors"]) == ([(1, 2)], [])


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        ("if mode in {}: print()", "unlisted"),
        ("if mode not in {}: raise ValueError", "value"),
        ("if mode in {}: pass\n elif mode == 'z': pass\n else: raise ValueError", "value"),
        ("assert mode in {}", "value"),
    ],
)
def test_a_lost_value_is_an_error_only_if_something_refuses_it(project, index, body, kind):
    for version, values in {"1.0": ("a", "b", "c"), "2.0": ("a", "b")}.items():
        index.publish("trl", version, {"trl/__init__.py": f"def run(mode):\n {body.format(values)}"})
    project.write({"regraft.toml": ""})
    outcome = finds_what_is_marked(project, f"import trl\ntrl.run(mode='c')  # {kind} trl.run.mode")
    assert outcome.status == project.run("check").status == (kind == "value")


def test_what_only_looks_like_a_break_is_no_error(project, index):
    old = """
        import inspect
        class Layer:
            def __init__(self, config): ...
        class NetForText:
            base_model_prefix = "model"
            def __init__(self):
                self.model = self.visual = self.head = 1
            def run(self):
                if "enable" in inspect.signature(self.switch).parameters:
                    self.switch(enable=True)
                self.reorder()
            def switch(self, enable): ...
            def reorder(self): ...
    """
    middle = old.replace("self.model = self.visual = ", "")
    new = middle.replace("self.head = 1", "pass").replace("reorder", "sort")
    for version, source in {"5.1.0": old, "5.2.0": middle, "5.3.0": new}.items():
        index.publish("transformers", version, {"transformers/__init__.py": source})
    project.require("transformers>=5.2")
    source = """
        from transformers import Layer, NetForText
        class Own(Layer):
            def __init__(self):
                super(Layer, self).__init__()
                super(Own, self).__init__()  # required transformers.Layer
        class SearchMixin:
            def search(self): self.reorder()
        class Net(NetForText):
            def switch(self, module): self.model
            def reorder(self): ...
        def embed(net: "NetForText"):
            net.visual  # unconfirmed transformers.NetForText.visual
            net.head  # removed transformers.NetForText.head
    """
    finds_what_is_marked(project, source)
