"""What `nox -s smoke` trains on each release of TRL."""

import os
import subprocess
import sys

import pytest
from packaging.version import Version

from parity.checks import TRAINERS, TRL, each_trainer, every_trainer, same_run
from parity.pipeline import under_one_system_prompt
from regraft.trainers.shared.optimizations import SHARED_PASSES, SPENDING_PASSES
from regraft.trials import Case
from regraft.trials.training import with_reward_model


def checkpointing(reentrant):
    return {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}


@every_trainer
def test_lora_with_reentrant_checkpointing(trainer, row, monkeypatch):
    monkeypatch.setenv("REGRAFT_STRICT", "1")
    row.update(trainer=trainer, name="lora")
    stock, patched = same_run(Case(trainer, options=checkpointing(True)), row=row)
    row["tokens"] = [stock.step_tokens[-1], patched.step_tokens[-1]]  # the first step has the probe's too
    assert patched.step_tokens[-1] < 0.8 * stock.step_tokens[-1]
    if TRAINERS[trainer].samples:
        rollouts = patched.report[f"{trainer}-rollouts"]
        assert "packed" in rollouts.counts and "stock" not in rollouts.counts
        assert bool(patched.report["repair-sampling-context"].notes) == (Version("0.22") > TRL)


@every_trainer
def test_full_with_a_reference_model_and_evaluation(trainer, row, monkeypatch):
    monkeypatch.setenv("REGRAFT_STRICT", "1")
    row.update(trainer=trainer, name="full")
    case = Case(trainer, lora=False, chat=True, evaluate=True, accumulation=1, options=checkpointing(False))
    if case.spec.has_teacher:
        case = case.but(teacher={"model_type": "llama", "hidden": 48}).with_options(beta=0.5, temperature=0.8)
    if case.spec.has_rewards:
        case = case.but(batch=8).with_options(beta=0.1, temperature=0.8, num_iterations=2)
        case = with_reward_model(case)
    _, patched = same_run(case, row=row)
    if case.spec.has_rewards:
        assert set(patched.report[f"{trainer}-reward-models"].notes) == {"tier: packed"}


@each_trainer(without=set(TRAINERS) - {"sft"})
def test_packed_documents_with_the_other_loss(trainer, row, monkeypatch):
    monkeypatch.setenv("REGRAFT_STRICT", "1")
    row.update(trainer=trainer, name="packing")
    options = {"packing": True, "max_length": 64, "loss_type": "dft"}
    same_run(Case(trainer, steps=1, rows=under_one_system_prompt(), options=options), row=row)


@every_trainer
@pytest.mark.usefixtures("as_gpu")
def test_on_a_gpus_branches(trainer, row, monkeypatch):
    monkeypatch.setenv("REGRAFT_STRICT", "1")
    row.update(trainer=trainer, name="as a gpu")
    _, patched = same_run(Case(trainer, "qwen3", completion=(1, 32), options=checkpointing(False)), row=row)
    fused = "fused: norms, rotary embedding, gated MLPs"
    assert patched.report["layers"].notes == (f"{fused}, LoRA", *[fused] * TRAINERS[trainer].has_teacher)
    if TRAINERS[trainer].spare_memory:
        assert {SHARED_PASSES, SPENDING_PASSES} <= patched.report[trainer].counts.keys()
    if TRAINERS[trainer].samples:
        assert patched.report[f"{trainer}-rollouts"].counts["replayed steps"] > 10


@pytest.mark.skipif(str(TRL) != "1.15.0", reason="only this release needs Triton")
def test_patched_needs_no_triton(row):
    row.update(trainer="all", name="without triton")
    names = [name for name, spec in TRAINERS.items() if not spec.has_teacher]  # TRL's divergence needs it
    script = (
        "import sys; sys.modules['triton'] = None\n"
        "from regraft.trials import Case, train\n"
        f"for name in {names}:\n"
        "    run = train(Case(name), patched=True)\n"
        "    assert run.update.norm() > 0 and run.report[name].counts['packed']\n"
    )
    variables = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run([sys.executable, "-c", script], env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    row["tier"] = "packed"
