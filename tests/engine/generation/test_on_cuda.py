"""Decoding where CUDA's own rules count."""

import gc

import pytest
import torch
from transformers import TrainerCallback

import regraft
import tiny
from engine.generation.test_graphs import WIDTH, same_as_stock
from engine.generation.test_kv_cache import with_rows
from parity.checks import same_run
from regraft import trials
from regraft.engine.device import memory_usage
from regraft.engine.kernels import decode_attention, selfcheck
from regraft.tools.bench import agents, workloads
from regraft.trials import Case
from regraft.trials.training import trained_weights


@pytest.mark.parametrize(
    "gpu",
    [
        pytest.param("H100", marks=pytest.mark.gpu),
        pytest.param("A100", marks=[pytest.mark.gpu(capability="8.0"), pytest.mark.slow]),
    ],
)
def test_experts_are_replayed_where_their_grouped_matmul_makes_a_host_sync(gpu, references):
    """It does so in float32, and before Hopper in every type."""
    case = Case("grpo", "qwen3_moe", lora=False, completion=(30, 40), steps=1, accumulation=1, batch=8)
    _, patched = same_run(case)
    assert patched.report["grpo-rollouts"].counts["replayed steps"]


def counts_on_a_gpu_of_stocks_size(case):
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    trials.train(case, patched=False)
    gc.collect()
    torch.cuda.set_per_process_memory_fraction(
        torch.cuda.max_memory_reserved() / torch.cuda.mem_get_info()[1]
    )
    try:
        return trials.train(case, patched=True).report["grpo-rollouts"].counts
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.slow
@pytest.mark.gpu
def test_a_gpu_that_is_just_large_enough_for_stock_trains_an_agent(references):
    pytest.importorskip("transformers", "5")
    case = workloads.with_settings(workloads.rollouts()["agent-tiny"], {"max_steps": 2})
    case = agents.with_tool(
        case.with_options(max_tool_calling_iterations=3, generation_kwargs={"max_new_tokens": 8})
    )
    counts = counts_on_a_gpu_of_stocks_size(case)
    assert counts["replayed steps"] and counts["turns that kept their KV cache"]


@pytest.mark.slow
@pytest.mark.gpu
def test_a_gpu_that_is_just_large_enough_for_stocks_kv_cache_trains(references):
    """Many rows are sampled and one is scored at a time, so stock's peak is its cache."""
    sizes = {"batch": 1, "accumulation": 16, "generations": 2, "prompt": (4, 8), "completion": (96, 96)}
    case = Case("grpo", traits={"head_dim": 64}, layers=6, steps=1, **sizes)
    assert counts_on_a_gpu_of_stocks_size(case.with_options(gradient_checkpointing=True))["replayed steps"]


@pytest.mark.gpu
def test_a_logits_processor_may_free_the_graphs_workspace(references, simulator):
    def processor(ids, scores):
        if ids.shape[1] == WIDTH + 14:
            torch._C._cuda_clearCublasWorkspaces()
        return scores

    arguments = with_rows(1, "cuda", eos_token_id=None) | {"logits_processor": [processor]}
    assert same_as_stock(tiny.model(num_hidden_layers=1).cuda(), arguments)["recordings"] == 2


@pytest.mark.slow
def test_a_self_check_that_runs_out_of_memory_is_repeated_in_the_next_step(as_gpu, monkeypatch):
    monkeypatch.setenv("REGRAFT_STRICT", "1")  # nothing has gone wrong
    selfcheck.forget()
    checks, check = [], decode_attention._self_check

    def short_of_memory_once(variant):
        checks.append(variant)
        if len(checks) == 1:
            raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")
        check(variant)

    monkeypatch.setattr(decode_attention, "_self_check", short_of_memory_once)
    _, patched = same_run(Case("grpo", layers=1, completion=(4, 4), accumulation=1))
    assert [note for note in patched.report["gpu"].notes if "decode attention" in note] == [
        "decoding attends through SDPA in this step, because the self-check of the decode attention kernel "
        "ran out of memory",
        "the decode attention kernel passed its self-check",
    ]
    assert checks.count(checks[0]) == 2


@pytest.mark.slow
@pytest.mark.gpu
def test_a_run_with_dropout_is_resumed_exactly(references, tmp_path):
    """The first step's completions are long, so a run that has seen them expects a graph to pay."""
    case = Case("grpo", layers=1, lora_options={"lora_dropout": 0.2}, completion=(40, 40), accumulation=1)
    ends = {"sequence_bias": [[[1], 99.0]]}
    case = case.with_options(generation_kwargs=ends, save_strategy="steps", save_steps=1)

    def trained(**resume):
        class Lengths(TrainerCallback):
            def on_step_begin(self, args, state, control, **_):
                run.trainer.generation_config.min_new_tokens = 5 if state.global_step else 20

        regraft.unpatch()
        run = trials.build(case, tmp_path, patched=True)
        run.trainer.add_callback(Lengths())
        return trials.measure(run, **resume)

    whole, resumed = trained(), trained(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    assert torch.equal(*(trained_weights(run.trainer.model) for run in (resumed, whole)))
    assert resumed.update.any() and whole.report["grpo-rollouts"].counts["replayed steps"]


@pytest.mark.gpu
def test_memory_is_read_for_the_device_as_accelerate_names_it():
    assert memory_usage(torch.device("cuda")) == memory_usage(torch.device("cuda:0")) is not None
