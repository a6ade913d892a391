import json
import re

import pytest

from compat.index_server import as_bytes

TRL = """
from dataclasses import dataclass
class TrlParser:
    def __init__(self, dataclass_types): ...
    def parse_args_and_config(self, **options): ...
@dataclass
class ModelConfig:
    model: str = ""
    {dtype}: str = ""
@dataclass
class SFTConfig:
    steps: int = 1
    seed: int = 1
    shuffle: bool = True
    learning_rate: float = 1
    width: int = 1
    loss: str = "a"
    def __post_init__(self):
        if self.loss not in ("a", "b", "{dtype}"):
            raise ValueError
@dataclass
class DPOConfig:
    steps: int = 1
    beta: float = 1
    {width}: int = 1
"""
SFT = """
def make_parser():
    from trl import ModelConfig, SFTConfig, TrlParser
    dataclass_types = (SFTConfig, ModelConfig)
    return TrlParser(dataclass_types)
"""
SCRIPT = """
from trl import ModelConfig, TrlParser
from app.configs import Mine
parser = TrlParser((Mine, ModelConfig))
parser.add_argument("--dry-run")
parser.parse_args_and_config()
"""
CONFIGS = "import trl\nclass Mine(trl.SFTConfig):\n own: int = 1"
DPO = "import trl\ntrl.TrlParser(trl.DPOConfig).parse_args_and_config()"


@pytest.fixture(autouse=True)
def _published(project, index):
    for version, names in {"1.0": ("old_dtype", "width"), "1.1": ("dtype", "breadth")}.items():
        source = TRL.format(dtype=names[0], width=names[1])
        index.publish("trl", version, {"trl/__init__.py": source, "trl/scripts/sft.py": SFT})
    project.require("trl>=1.0")
    project.write({"app/__init__.py": "", "app/configs.py": CONFIGS, "app/sft.py": SCRIPT, "dpo.py": DPO})


def found(outcome):
    findings = outcome.json["findings"]
    return [(f["file"], f["line"], f["symbol"].rpartition(".")[2], f["versions"]) for f in findings]


LAUNCHES = {
    "plain.sh": """
        python app/sft.py --model m \\
          --old_dtype x \\
          --own 1 --dry-run --no_shuffle --learning 1 > log --old-dtype=y 2>&1
    """,
    "variables.slurm": """
        #SBATCH --nodes 2
        ARGS=(--steps 1  # it's --width
          --old_dtype "$1")
        export CMD=" $ROOT/app/sft.py \\
          --old_dtype x"
        LAUNCHER="A=1 accelerate launch --num_processes $(nproc)"
        srun $MORE --wait=60 bash -c "$LAUNCHER $CMD"
        ${PYTHON:-python3} -m app.sft "${ARGS[@]}" "$@"
    """,
    "branches.sh": """
        if [ -n "$1" ]; then EXTRA="--old_dtype a"; else
          EXTRA="--seed 1"; fi
        cd app && uv run sft.py $EXTRA --model "a --quoted b" | tee --append log
        sbatch --time 1 <<EOF
        torchrun --standalone -m app.sft --old_dtype b
        EOF
        sbatch --wrap="python app/sft.py --old_dtype c"
    """,
    "documents.sh": """
        read -r -d '' FIRST <<EOF
        --old_dtype a
        EOF
        command="python app/sft.py $FIRST `# why`"
        if [ "$1" ]; then command+=" --seed 1"; else command+=" --old_dtype b"; fi
        eval $command $(cat <<EOF
        --old_dtype c
        EOF
        )
    """,
    "functions.job": """
        #!/bin/bash -l
        train() { python app/sft.py --steps 1 "$@"; train --seed 1; }
        function twice { train "${@}"; train $1 $2; }
        train --old_dtype a
        twice --old_dtype b
    """,
    "command.sh": """
        trl sft --num_processes 2 --steps 1 \\
          --old_dtype x
        python -m trl.scripts.sft --old_dtype x
    """,
    "Makefile": """
        PYTHON ?= python
        FLAGS := --steps 1 \\
        \t--old_dtype x
        train: data
        \t@$(PYTHON) app/sft.py $(FLAGS) --seed $$RANDOM \\
        \t\t--old_dtype $(shell cat x)
        lint: ; ruff check app/sft.py --fix
    """,
}


@pytest.mark.parametrize("name", LAUNCHES)
@pytest.mark.parametrize("ending", [b"\n", b" \r\n"])
def test_a_lost_flag_is_found_at_its_line(project, name, ending):
    text = as_bytes(LAUNCHES[name])
    project.write({name: b"\xef\xbb\xbf" + text.replace(b"\n", ending)})
    lines = [n for n, line in enumerate(text.splitlines(), 1) if re.search(rb"--old.dtype", line)]
    outcome = project.run("scan", name)
    assert found(outcome) == [(name, line, "old_dtype", ["1.1"]) for line in lines]
    assert (outcome.status, outcome.json["files"]) == (1, 1)


def test_flags_of_other_programs_are_left_alone(project):
    commands = """
        cp app/sft.py --force x
        python -m black app/sft.py --check
        python other.py app/sft.py --check
        echo python app/sft.py --shown
        # python app/sft.py --commented
        conda run -n trl python other.py --check; mv trl old --force
        if [ "$1" ]; then A="--beta 1"; python dpo.py $A; else A="--own 1"; python app/sft.py $A; fi
        pip install trl peft --upgrade
        python app/sft.py --steps 1 && ls --all
    """
    project.write({"run.sh": commands, "other.py": ""})
    assert found(project.run("scan", ".")) == []


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ('python "$1" --old_dtype x', "passes flags to a script"),
        ("python ../trl/examples/gone.py --old_dtype x", "passes flags to gone.py, which is not in"),
        (". ./common.sh; python app/sft.py $FLAGS", "passes arguments that are known only"),
    ],
)
def test_a_launch_that_cannot_be_followed_is_not_counted_as_read(project, command, said):
    project.write({"run.sh": command})
    report = project.run("scan", "run.sh").json
    assert report["files"] == 0 and f"run.sh:1 {said}" in report["skipped"][0]


def test_a_job_file_and_a_recipe_with_a_closing_marker_are_found(project):
    project.write({"a.job": "#!/bin/sh\ntrl sft --old_dtype x", "b.yaml": "---\nold_dtype: x\n---\n"})
    assert [finding[:2] for finding in found(project.run("scan", "."))] == [("a.job", 2), ("b.yaml", 2)]


def test_a_notebook_launches_too(project):
    sources = ["x = 1\n!python app/sft.py \\\n --old_dtype {x}", "%%bash\ntrl sft --old_dtype x"]
    cells = [{"cell_type": "code", "source": source} for source in sources]
    project.write({"run.ipynb": json.dumps({"cells": cells})})
    assert [(f["cell"], f["line"]) for f in project.run("scan", ".").json["findings"]] == [(1, 3), (2, 2)]


RECIPE = "env: {A: 1}\nsteps: 1\nold_dtype: x\nown: 1\nmistyped: 1\n"


@pytest.mark.parametrize(
    "files",
    [
        {"run.sh": "python app/sft.py --config r/a.yaml"},
        {"README.md": "```\n$ accelerate launch app/sft.py \\\n  --config=r/a.yaml\n```"},
        {"app/sft.py": f"# python app/sft.py --config r/a.yaml{SCRIPT}"},
    ],
    ids=lambda files: next(iter(files)),
)
def test_every_key_of_a_recipe_that_a_command_names_must_be_a_field(project, files):
    project.write({"r/a.yaml": RECIPE, **files})
    assert found(project.run("scan", "r/a.yaml")) == [
        ("r/a.yaml", 3, "old_dtype", ["1.1"]),
        ("r/a.yaml", 5, "mistyped", ["1.0", "1.1"]),
    ]


def test_a_parser_that_passes_over_keys_breaks_only_on_those_that_it_once_took(project):
    lenient = SCRIPT.replace("config()", "config(fail_with_unknown_args=False)")
    project.write({"a.yaml": RECIPE, "app/sft.py": lenient, "run.sh": "python app/sft.py --config a.yaml"})
    assert found(project.run("scan", ".")) == [("a.yaml", 3, "old_dtype", ["1.1"])]


@pytest.mark.parametrize("against", [(), ("--against", "trl=1.1")])
def test_other_recipes_go_to_the_parser_that_fits(project, against):
    project.write(
        {
            "r/one.yaml": "steps: 1\nseed: 1\nwidth: 1",
            "r/two.yml": "<<: {steps: 1, beta: 1}\n'width': 1",
            "r/dpo/tie.yaml": "steps: 1\nwidth: 1",
            "r/launcher.yaml": "num_processes: 1\nmixed_precision: bf16\nseed: 1",
        }
    )
    outcome = project.run("scan", "r", *against)
    assert found(outcome) == [("r/dpo/tie.yaml", 2, "width", ["1.1"]), ("r/two.yml", 2, "width", ["1.1"])]
    assert (outcome.json["files"], len(outcome.json["skipped"])) == (3, 1)
    assert project.run("scan", "r/launcher.yaml").status == 3


def test_a_lost_value_is_found(project):
    project.write({"a.yaml": "loss: old_dtype\nmodel: b", "run.sh": "trl sft --loss old_dtype --model mine"})
    findings = project.run("scan", ".").json["findings"]
    assert [(f["file"], f["kind"], f["versions"]) for f in findings] == [
        ("a.yaml", "value", ["1.1"]),
        ("run.sh", "value", ["1.1"]),
    ]


def test_a_json_recipe_is_read_where_a_command_names_it(project):
    project.write({"a.json": b'{\n\t"old_dtype": 1\n}', "run.sh": "trl sft --config a.json"})
    assert found(project.run("scan", ".")) == [("a.json", 2, "old_dtype", ["1.1"])]


def test_check_and_written_pins_see_recipes(project):
    project.write({"a.yaml": "steps: 1\nold_dtype: x", "regraft.toml": ""})
    broken = [(r["pin"], r["version"]) for r in project.run("check").with_status("broken")]
    assert broken == [("uses:option:trl.SFTConfig(old_dtype)", "1.1")]
    project.run("scan", ".", "--write-pins")
    assert project.run("check").statuses("option:trl.SFTConfig(old_dtype)") == {
        "1.0": "ok",
        "1.1": "broken",
    }


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.yaml", LAUGHS, "limit of 100,000 values"),
        ("a.yaml", "a: &a {<<: *a}", "limit of 100,000 values"),
        ("a.yaml", "a: " + "[" * 60 + "]" * 60, "limit of 50 levels"),
        ("a.yaml", "steps: 1\n" * 200_000, "limit of 1 MiB"),
        ("a.yaml", "steps: 1\nmodel:\n\t- x", "not valid YAML: found character"),
        ("a.sh", "A=x\n" + "A=$A$A\n" * 60, "limit of 4 MiB"),
        ("a.sh", "(" * 5000 + "ls" + ") " * 5000, "nested"),
        ("a.sh", "ls".encode("utf-16-le"), "not UTF-8"),
        ("Makefile", "A := x\n" + "A := $(A)$(A)\n" * 60, "limit of 4 MiB"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_file_past_a_limit_is_refused_and_not_counted(project, name, content, cause):
    project.write({f"r/{name}": content})
    outcome = project.run("scan", "r")
    assert (outcome.status, outcome.json["files"]) == (3, 0) and cause in outcome.json["errors"][0]
