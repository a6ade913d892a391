"""Breaks in what upstream accepts or returns, where no name goes missing from its signatures."""

import pytest

from compat.scanning.test_flow import finds_what_is_marked

TRANSFORMERS = """
import enum, warnings
from dataclasses import dataclass, field
from typing import Literal

class Schedule(str, enum.Enum):
    LINEAR = "linear"
    COSINE = "cosine"
    POLY = "poly"  # old

class Limits:
    rank: int = 4 * 4

@dataclass
class TrainingArguments:
    output_dir: str = "out"
    warmup_ratio: float = 0.0  # old
    schedule: Schedule | str = "linear"  # old
    schedule: Schedule | str = Schedule.LINEAR  # new
    rank: int = 16  # old
    rank: int = Limits.rank  # new
    tags: list = field(default_factory=lambda: [])  # old
    tags: list = field(default_factory=list)  # new
    side: Literal["left", "right", "both"] = "left"  # old
    side: Literal["left", "right"] = "left"  # new
    cpu: bool = False
    def __post_init__(self):
        if isinstance(self.schedule, int):
            warnings.warn("a number for schedule is deprecated", FutureWarning)
        if self.side == "right":  # new
            warnings.warn("side='right' is deprecated", FutureWarning)  # new
        if self.cpu:  # new
            warnings.warn("cpu is deprecated", FutureWarning)  # new

class Engine:
    def __init__(self, model, **kwargs):
        self.quiet = kwargs.pop("quiet", False)
        self.arguments = TrainingArguments(**kwargs)

class HfArgumentParser:
    def __init__(self, dataclass_types): ...
    def parse_args_into_dataclasses(self): ...

SUPPORTED_TASKS = {"fill": 1, "write": 2}
SUPPORTED_TASKS["summarize"] = 3  # old
def pipeline(task, **kwargs): ...

class PretrainedConfig:
    def __init__(self, **kwargs):
        self.pad_id = 0  # old
        for key, value in kwargs.items():
            setattr(self, key, value)
class LlamaConfig(PretrainedConfig):
    attribute_map = {"width": "size"}  # new
    def __init__(self, **kwargs):
        self.width = self.theta = 1  # old
        self.pad_id = 0  # new
class PreTrainedTokenizerBase:
    SPECIAL = ["eos_token", "pad_token"]
    def __getattr__(self, key): ...
    def encode_all(self): ...  # old
    def eos_token_id(self): ...  # old
    def apply_chat_template(self, chat, tokenize=True, return_dict=False): ...  # old
    def apply_chat_template(self, chat, tokenize=True, return_dict=True): ...  # new
class PreTrainedModel:
    @classmethod
    def from_pretrained(cls, path, **kwargs):
        kwargs.pop("in_4bit", None)  # old
        kwargs.pop("fast", None)  # old
        for name in ["fast"]: kwargs.pop(name, None)  # new
        return cls(**kwargs)
class Auto:
    @classmethod
    def from_pretrained(cls, path, **kwargs): ...
class AutoModel(Auto): ...
class AutoConfig(Auto): ...
class AutoTokenizer(Auto): ...
class Cache: ...  # old
"""
TRL = """
from dataclasses import dataclass
from transformers import TrainingArguments
@dataclass
class DPOConfig(TrainingArguments):
    loss_type: str = "sigmoid"
"""
DPO_TRAINER = """
def loss(loss_type):
    if loss_type in ("sigmoid", "ipo"): ...
    elif loss_type == "aot_pair": ...  # old
"""


def of_age(source, age):
    other = "# new" if age == "old" else "# old"
    return "\n".join(line for line in source.splitlines() if not line.endswith(other))


@pytest.fixture(autouse=True)
def _published(project, index):
    for age, transformers, trl in (("old", "4.57.0", "1.0.0"), ("new", "5.0.0", "1.1.0")):
        index.publish("transformers", transformers, {"transformers/__init__.py": of_age(TRANSFORMERS, age)})
        files = {"trl/__init__.py": "from .dpo_config import DPOConfig", "trl/dpo_config.py": TRL}
        index.publish("trl", trl, files | {"trl/dpo_trainer.py": of_age(DPO_TRAINER, age)})
    project.require("transformers")


CASES = {
    "parsed arguments": """
        from dataclasses import dataclass
        from transformers import HfArgumentParser, TrainingArguments
        @dataclass
        class Own:
            warmup_ratio: float = 0
        def main(own, arguments):
            own.warmup_ratio, arguments.rank
            arguments.warmup_ratio  # removed transformers.TrainingArguments.warmup_ratio
        def parse():
            parser = HfArgumentParser((Own, TrainingArguments))
            return parser.parse_args_into_dataclasses()
        main(*parse())
        only = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()[0]
        only.warmup_ratio  # removed transformers.TrainingArguments.warmup_ratio
    """,
    "loaded objects": """
        from transformers import AutoConfig, AutoTokenizer, LlamaConfig
        config = AutoConfig.from_pretrained("x")
        config.pad_id, config.width, config.from_its_file
        config.theta  # removed transformers.PretrainedConfig.theta
        LlamaConfig().theta  # removed transformers.LlamaConfig.theta
        LlamaConfig(theta=2).theta
        hasattr(config, "theta") and config.theta
        tokenizer = AutoTokenizer.from_pretrained("x")
        tokenizer.eos_token_id
        tokenizer.encode_all()  # removed transformers.PreTrainedTokenizerBase.encode_all
    """,
    "keywords": """
        from transformers import AutoModel, Engine
        Engine("x", quiet=True, rank=2)
        Engine("x", warmup_ratio=0.1)  # keyword transformers.Engine.warmup_ratio
        AutoModel.from_pretrained("x", fast=True, never_named=1)
        AutoModel.from_pretrained("x", in_4bit=True)  # keyword transformers.AutoModel.from_pretrained.in_4bit
        try:
            AutoModel.from_pretrained("x", in_4bit=False)
        except TypeError:
            pass
    """,
    "values and keys": """
        from transformers import SUPPORTED_TASKS, TrainingArguments, pipeline
        TrainingArguments("poly", schedule="cosine", side="left")
        TrainingArguments(schedule="poly")  # value transformers.TrainingArguments.schedule
        TrainingArguments(side="both")  # value transformers.TrainingArguments.side
        TrainingArguments(side="right")  # deprecated transformers.TrainingArguments.side
        TrainingArguments(cpu=True)  # deprecated transformers.TrainingArguments.cpu
        pipeline("write"), pipeline("from-a-plug-in")
        pipeline("summarize")  # value transformers.pipeline.task
        SUPPORTED_TASKS["write"], SUPPORTED_TASKS["from-a-plug-in"], SUPPORTED_TASKS.get("summarize")
        SUPPORTED_TASKS["summarize"]  # key transformers.SUPPORTED_TASKS['summarize']
        "summarize" in SUPPORTED_TASKS and SUPPORTED_TASKS["summarize"]
    """,
}


@pytest.mark.parametrize("source", CASES.values(), ids=CASES)
def test_exactly_the_marked_lines_are_found_and_can_be_pinned(project, source):
    outcome = finds_what_is_marked(project, source)
    assert {tuple(finding["versions"]) for finding in outcome.json["findings"]} == {("5.0.0",)}
    project.run("scan", ".", "--write-pins")
    broken = [r for r in project.run("check").with_status("broken") if not r["pin"].startswith("uses:")]
    assert {result["version"] for result in broken} == {"5.0.0"}


@pytest.mark.parametrize(
    ("use", "versions"),
    [
        ("chat(x).to('cpu').shape", ["5.0.0"]),
        ("model.generate(chat(x))", ["5.0.0"]),
        ("chat(x)['input_ids']", ["4.57.0"]),
        ("chat(x, return_dict=False).shape, len(chat(x)), chat(x, tokenize=False)[:, 0]", None),
    ],
)
def test_a_default_that_decides_the_type_of_a_result_is_an_error(project, use, versions):
    loading = (
        "import transformers\nchat = transformers.AutoTokenizer.from_pretrained('x').apply_chat_template"
    )
    project.write({"code.py": f"{loading}\n{use}"})
    errors = [f for f in project.run("scan", ".").json["findings"] if f["severity"] == "error"]
    assert [(f["kind"], f["versions"]) for f in errors] == [("result", versions)] * bool(versions)


def test_a_value_that_only_the_trainer_looks_at(project):
    source = """
        from trl import DPOConfig
        DPOConfig(loss_type=["ipo", "aot_pair"])  # unlisted trl.DPOConfig.loss_type
    """
    finds_what_is_marked(project, source)


def test_an_inherited_field_is_checked_in_each_allowed_release_of_the_dependency(project):
    def errors(source, *requirements, flags=()):
        project.require("trl==1.0.0", *requirements)
        project.write({"code.py": f"import trl\n{source}"})
        findings = project.run("scan", ".", *flags).json["findings"]
        return [(f["symbol"], f["versions"]) for f in findings if f["symbol"].startswith("transformers")]

    lost = [("transformers.TrainingArguments.warmup_ratio", ["5.0.0"])]
    assert errors("trl.DPOConfig(warmup_ratio=0.1, loss_type='ipo')", "transformers>=4.57") == lost
    assert errors("trl.DPOConfig().warmup_ratio", "transformers>=4.57") == lost
    assert errors("trl.DPOConfig(warmup_ratio=0.1)", "transformers<5") == []
    assert (
        errors("trl.DPOConfig(warmup_ratio=0.1)", "transformers<5", flags=["--against", "transformers=5.0.0"])
        == lost
    )
    assert errors("try:\n trl.DPOConfig(warmup_ratio=0.1)\nexcept TypeError:\n pass", "transformers") == []


def test_a_release_under_check_must_have_what_its_dependencies_import(project, index):
    index.publish("peft", "0.17.0", {"peft/__init__.py": "from transformers import Cache"})
    index.publish("peft", "0.18.0", {"peft/__init__.py": "from transformers import Engine"})
    project.write({"code.py": "import trl"})
    for requirement, kinds in (("peft==0.17.0", ["companion"]), ("peft>=0.17", [])):
        project.require("trl", "transformers<5", requirement)
        findings = project.run("scan", ".", "--against", "transformers=5.0.0").json["findings"]
        assert [finding["kind"] for finding in findings] == kinds


COMBINED = """
[[pins]]
name = "pair"
any_of = [{ all_of = ["transformers.Cache", "transformers.Engine"] }, "transformers.Nothing"]

[[pins]]
name = "idle"
if = "transformers.Cache"
then = { kind = "keyword", symbol = "transformers.TrainingArguments", keyword = "warmup_ratio" }

[[pins]]
name = "needed"
if = { all_of = ["transformers.Engine", "transformers.Auto"] }
kind = "keyword"
symbol = "transformers.TrainingArguments"
keyword = "warmup_ratio"

[[pins]]
name = "spelling"
kind = "default"
symbol = "transformers.TrainingArguments"
all_of = [{ keyword = "rank", value = "16" }, { keyword = "tags", value = "list()" }]
"""


def test_pins_combine(project):
    project.write({"regraft.toml": COMBINED})
    outcome = project.run("check")
    statuses = {name: [*outcome.statuses(name).values()] for name in ("pair", "idle", "needed", "spelling")}
    assert statuses == {
        "pair": ["ok", "broken"],
        "idle": ["ok", "ok"],
        "needed": ["ok", "broken"],
        "spelling": ["ok", "ok"],
    }


@pytest.mark.parametrize(
    ("pin", "message"),
    [
        ('then = "trl.A"', "then needs an if"),
        ('if = "trl.A"', "the key 'symbol' is missing"),
        ("all_of = []", "all_of must be a list of names or tables"),
        ('any_of = [{ all_of = "trl.A" }]', "all_of must be a list of names or tables"),
        ('if = "trl.A"\nthen = "peft.B"', "must be in one package"),
        ('any_of = ["trl.A"]\nall_of = ["trl.B"]', "put one inside the other"),
    ],
)
def test_a_faulty_combination_is_explained(project, pin, message):
    project.write({"regraft.toml": f"[[pins]]\n{pin}"})
    outcome = project.run("check")
    assert outcome.status == 2 and message in outcome.stderr
