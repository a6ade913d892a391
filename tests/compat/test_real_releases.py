"""Against the published releases. These need the package index, as `nox -s compat` does."""

import ast
import json
import re
import shutil
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from packaging.specifiers import SpecifierSet

from regraft.patching import PATCHES
from regraft_compat.claims import pins
from regraft_compat.project.config import for_checking
from regraft_compat.sources.catalog import Access, Catalog

ROOT = Path(__file__).parents[2]
GRPO = "trl/trainer/grpo_trainer.py"
METHOD = "_get_per_token_logps_and_entropies"
HISTORY = json.loads(Path(__file__).with_name("observed_names.json").read_text())


@pytest.fixture
def copy(on_real_index):
    """TRL 1.0.0, unpacked without its metadata."""
    files = (
        Catalog(for_checking().packages, Access(cache_dir=Path(on_real_index.cache)))
        .find("trl", "1.0.0")
        .open()
    )
    on_real_index.write({f"copy/{path}": content for path, content in files.read_many(files.paths)})
    return on_real_index.folder / "copy"


def check_edited(project, copy, edit):
    before = (copy / GRPO).read_text()
    (copy / GRPO).write_text(after := edit(before))
    assert after != before
    return project.run("check", "--against", f"trl={copy}")


def test_comments_and_line_wrapping_change_nothing(on_real_index, copy):
    outcome = check_edited(on_real_index, copy, lambda text: "# reflowed\n" + ast.unparse(ast.parse(text)))
    assert (outcome.status, outcome.statuses("patch:grpo")) == (0, {"1.0.0": "ok"})


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (METHOD, f"{METHOD}_v2", f"the nearest is {METHOD}_v2"),
        ("model(**model_inputs)", "model.run(model_inputs)", "nearest source"),
    ],
    ids=["renamed", "anchor changed"],
)
def test_an_edit_of_a_patched_method_is_a_break(on_real_index, copy, old, new, cause):
    outcome = check_edited(on_real_index, copy, lambda text: text.replace(old, new))
    assert (outcome.status, outcome.statuses("patch:grpo")) == (1, {"1.0.0": "broken"})
    assert cause in outcome.stdout


def test_every_pin_without_a_version_range_can_fail(on_real_index, copy):
    """A pin with a version range is seen to fail outside it."""
    listed = [
        p
        for p in for_checking().pins
        if p.group == "pins" and p.forms[0].module == "trl" and not p.version_range
        if SpecifierSet(p.only).contains("1.0.0")  # the copy has no later trainer
    ]
    names = {pin.name: {form.symbol.rpartition(".")[2] for form in pin.forms} for pin in listed}
    sources = {path: path.read_text() for path in copy.rglob("*.py")}
    for classes in (False, True):  # apart, so that a method's pin does not fail for the loss of its class
        chosen = {pin for pin, words in names.items() if min(words)[0].isupper() == classes}
        words = re.compile(rf"\b({'|'.join(word for pin in chosen for word in names[pin])})\b")
        for path, text in sources.items():
            path.write_text(words.sub(r"\1_gone", text))
        (copy / "VERSION").write_text("1.0.0")
        outcome = on_real_index.run("check", "--against", f"trl={copy}")
        assert chosen and chosen <= {result["pin"] for result in outcome.with_status("broken")}


def test_a_trainer_without_a_rule_and_patches_that_collide_are_breaks(on_real_index, monkeypatch):
    grpo = next(patch for patch in PATCHES if patch.name == "grpo")
    rule = replace(
        grpo.rules_for({"trl": "1.0.0"})[0],
        anchor="model(**model_inputs)",
        replacement="None",
        hits=1,
        offers=None,
    )
    rule = replace(rule, target=f"trl.GRPOTrainer.{METHOD}")
    twins = [replace(grpo, name=name, rules=(rule,)) for name in ("grpo", "twin")]
    monkeypatch.setattr(pins, "PATCHES", (*twins, replace(grpo, name="dpo", rules=())))
    broken = {
        r["pin"]: r["message"]
        for r in on_real_index.run("check", "--against", "trl=1.0.0").with_status("broken")
    }
    assert broken.keys() == {"patch:twin", *(f"patch:{name}" for name in pins.TRAINERS if name != "grpo")}
    assert broken["patch:twin"].startswith("after the earlier patches")


def test_with_no_index_and_no_cache_nothing_passes(on_real_index):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))  # bound but not listening
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}/simple"
        outcome = on_real_index.run("check", "--index-url", url, "--cache-dir", "empty")
    assert outcome.status == 3
    assert {result["status"] for result in outcome.json["results"]} == {"unknown"}


@pytest.mark.parametrize(
    "symbol", [s if s.startswith("trl.") else pytest.param(s, marks=pytest.mark.slow) for s in HISTORY]
)
def test_history_agrees_with_what_was_observed(on_real_index, symbol):
    present = {r["version"]: r["present"] for r in on_real_index.run("history", symbol).json["releases"]}
    assert {version: present[version] for version in HISTORY[symbol]} == HISTORY[symbol]


def test_scan_finds_the_drift_that_users_reported(on_real_index):
    on_real_index.require("trl>=0.18.2,<=1.20.0")
    source = """
        from trl import DPOTrainer, GRPOConfig, GRPOTrainer, ORPOTrainer
        GRPOConfig("out", max_prompt_length=8)
        class A(DPOTrainer):
            def concatenated_forward(self, model, batch, is_ref_model=False): ...
        class B(GRPOTrainer):
            def f(self, *arguments):
                logps, entropies = self._get_per_token_logps_and_entropies(*arguments)
    """
    on_real_index.write({"train.py": source})
    first = {
        (f["kind"], f["symbol"]): f["versions"][0] for f in on_real_index.run("scan", ".").json["findings"]
    }
    assert (
        first.items()
        >= {
            ("deprecated", "trl.ORPOTrainer"): "0.26.0",
            ("moved", "trl.ORPOTrainer"): "0.29.0",
            ("keyword", "trl.GRPOConfig.max_prompt_length"): "0.28.0",
            ("default", "trl.GRPOConfig.beta"): "0.19.0",
            ("default", "trl.GRPOConfig.loss_type"): "0.22.0",
            ("override", "trl.DPOTrainer.concatenated_forward"): "0.29.0",
            ("returns", f"trl.GRPOTrainer.{METHOD}"): "1.7.0",
        }.items()
    )


@pytest.mark.slow
def test_with_the_cap_lowered_a_break_above_it_warns(on_real_index):
    shutil.copytree(ROOT / "matrix", "matrix")
    lowered = re.sub(r'"trl>=.*"', '"trl>=0.28.0,<=0.28.0"', (ROOT / "pyproject.toml").read_text())
    extra = '\n[[pins]]\nsymbol = "trl.ORPOTrainer"\n'
    for use in ("module:trl.kernels.chunked_logprob", "trl.trainer.utils._use_triton"):
        extra += f'[[known]]\npin = "uses:{use}"\nversions = "<1.15"\nreason = "newer than this cap"\n'
    on_real_index.write(
        {"pyproject.toml": lowered, "matrix/pins.toml": Path("matrix/pins.toml").read_text() + extra}
    )
    outcome = on_real_index.run("check", "--package", "trl", form="table")
    assert outcome.status == 0 and "warning trl.ORPOTrainer: trl 0.29.0 to" in outcome.stdout
    assert on_real_index.run("check", "--package", "trl", "--strict").status == 1
    assert on_real_index.run("cap", "trl").json["blocked_at"] == "0.29.0"


@pytest.mark.slow
@pytest.mark.parametrize("form", ["wheel", "git"])
def test_it_works_installed_outside_the_checkout(on_real_index, form):
    subprocess.run([sys.executable, "-m", "venv", "env"], check=True)
    subprocess.run(
        ["env/bin/pip", "install", "-q", ROOT if form == "wheel" else f"git+{ROOT.as_uri()}"], check=True
    )
    command = ["env/bin/regraft", "check", "--against", "trl=1.0.0", "--format", "json"]
    assert "trl.GRPOTrainer" in {
        result["pin"] for result in json.loads(subprocess.check_output(command))["results"]
    }
