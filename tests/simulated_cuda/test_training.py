"""Every trainer on the simulated device, stock against patched, with the real Triton kernels."""

import pytest
from accelerate import dispatch_model

from parity.checks import TRAINERS, same_run
from regraft.trials import Case, differences, train, update_error
from regraft.trials.models import load_model

pytest.importorskip("triton")

FUSED_NORMS = {"aten::_fused_rms_norm", "aten::_fused_rms_norm_backward"}


def small(trainer):
    """Completions are long enough to repay a capture."""
    completion = (24, 24) if TRAINERS[trainer].samples else (1, 6)
    sizes = {"prompt": (3, 9), "completion": completion, "batch": 2, "generations": 2, "reward_levels": 1000}
    case = Case(trainer, "qwen3", steps=1, accumulation=1, **sizes)
    return case.with_options(generation_kwargs={"min_new_tokens": 24}) if case.spec.samples else case


@pytest.fixture(autouse=True)
def strict(stock_process, monkeypatch):
    monkeypatch.setenv("REGRAFT_STRICT", "1")


def assert_same_run_on_the_tuned_path(trainer, simulator, capsys):
    """Returns the names of the Triton kernels that ran."""
    with simulator.counting() as counts:
        _, patched = same_run(small(trainer))
    assert "fused layers (norms, rotary embedding, gated MLPs, LoRA)" in capsys.readouterr().err
    own_kernels = {name for name in counts.kernels_by_name if name.startswith("regraft.")}
    assert set(counts.kernels_by_name) >= FUSED_NORMS and len(own_kernels) >= 2
    if TRAINERS[trainer].samples:
        assert counts.replays >= patched.report[f"{trainer}-rollouts"].counts["replayed steps"] >= 8
    return own_kernels


@pytest.mark.gpu
@pytest.mark.parametrize(
    "trainer",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name in ("grpo", "distillation")))
        for name in TRAINERS
        if name != "rloo"
    ],
)
def test_a_trainer_gives_the_same_run_with_graphs_and_fused_layers(trainer, simulator, capsys):
    assert_same_run_on_the_tuned_path(trainer, simulator, capsys)


@pytest.mark.gpu
def test_rloo_gives_the_same_run_with_the_references_and_each_has_its_kernel(references, simulator, capsys):
    """Its kernels are GRPO's. A kernel that is renamed would lose its reference unseen."""
    launched = assert_same_run_on_the_tuned_path("rloo", simulator, capsys)
    assert {name for name in references if name.startswith("regraft.") and "dora" not in name} <= launched


@pytest.mark.gpu(gpus=2, memory="64MiB")
@pytest.mark.parametrize("trainer", ["grpo", "dpo"])
def test_a_model_on_two_gpus_is_packed(trainer, references, simulator):
    case, runs = small(trainer), []
    places = {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.norm": 0, "lm_head": 0}
    for patched in (False, True):
        model = dispatch_model(load_model(case), places | {"model.layers.0": 0, "model.layers.1": 1})
        with simulator.counting() as counts:
            runs.append(train(case.but(arguments={"model": model}), patched=patched))
    assert differences(*runs) == []
    assert runs[1].report[trainer].counts["packed"] and counts.bytes_between_gpus


@pytest.mark.parametrize(
    ("precision", "has_flash"),
    [
        pytest.param("bf16", True, marks=pytest.mark.gpu),
        pytest.param("fp16", False, marks=[pytest.mark.gpu(capability="7.5"), pytest.mark.slow]),
    ],
)
def test_half_precision_takes_flash_attention_where_there_is_one(precision, has_flash, references, simulator):
    case = small("dpo").with_options(**{precision: True})
    stock = train(case, patched=False)
    with simulator.counting() as counts:
        patched = train(case, patched=True)
    assert patched.report["dpo"].counts["packed"] and update_error(stock, patched) < 0.1
    assert ("aten::_flash_attention_backward" in counts.kernels_by_name) is has_flash
