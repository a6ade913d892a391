import pytest
import torch
import transformers

import regraft
from features.guards.conversations import CALL, THOUGHT, converse, needs_tools, returning
from regraft.trials import Case, build, measure, train
from regraft.upstream import releases


def said(capsys):
    return [line for line in capsys.readouterr().err.splitlines() if line.startswith("regraft: ")]


def test_a_run_says_what_is_on_logs_its_savings_and_sums_up(tmp_path, capsys):
    run, heard = build(Case("grpo"), tmp_path, patched=True), []

    class Logger(transformers.TrainerCallback):  # as W&B's and TensorBoard's are
        def on_log(self, args, state, control, logs, **_):
            heard.append(dict(logs))

    run.trainer.add_callback(Logger())
    counts = measure(run).report["grpo"].counts
    first, last = said(capsys)
    on, _, off = first.partition(" Off: ")
    assert "GRPO on Qwen2ForCausalLM. On: packing, the tiled head, fused layers (norms" in on
    assert "the faster decoder" in on and off.startswith("CUDA graphs (")
    assert (
        f"{counts['computed tokens']:,} tokens were computed in place of {counts['padded tokens']:,}" in last
    )
    lengths = sum(8 * log["completions/mean_length"] for log in run.logs)
    assert f"{round(lengths)} tokens were decoded" in last
    for log, logged in zip(run.logs, heard[:2], strict=True):
        assert log["regraft/fast_path"] == 1 and log["regraft/decoded_tokens_per_second"] > 0
        assert 0.3 < log["regraft/tokens_saved"] == logged["regraft/tokens_saved"] < 1
    assert run.logs[0]["regraft/tokens_saved"] != run.logs[1]["regraft/tokens_saved"]


def test_the_first_line_says_what_spare_memory_bought(capsys, as_gpu, monkeypatch):
    case = Case("dpo", steps=2, accumulation=3).with_options(gradient_checkpointing=True)
    train(case, patched=True)
    assert said(capsys)[0].endswith("MiB): 3 micro-batches share a pass; no layer is recomputed.")
    monkeypatch.setenv("REGRAFT_SPARE_MEMORY", "0")
    train(case, patched=True)
    assert "pare memory" not in said(capsys)[0]


def test_a_run_that_is_stopped_after_one_step_still_has_both_lines(tmp_path, capsys, as_gpu):
    class Stop(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = True

    run = build(Case("sft", steps=3), tmp_path, patched=True)
    run.trainer.add_callback(Stop())
    run.trainer.train()
    first, last = said(capsys)
    assert "On: packing" in first and "is done" in last


def test_a_run_that_gains_nothing_says_so_and_why(capsys):
    run = train(Case("dpo", steps=1, options={"neftune_noise_alpha": 5.0}), patched=True)
    first, last = said(capsys)[-2:]
    assert "On: nothing. Off: packing, the tiled head, fused layers (NEFTune" in first
    assert run.logs[0]["regraft/fast_path"] == 0 and "regraft/decoded_tokens_per_second" not in run.logs[0]
    assert "No model call took the fast path (NEFTune" in last and "Unset neftune_noise_alpha" in last


def test_savings_that_the_users_code_voids_are_listed_as_off(tmp_path, capsys):
    run = build(Case("dpo", steps=1), tmp_path, patched=True)
    run.trainer.model.get_base_model().model.layers[0].register_forward_hook(lambda *_: None)
    measure(run)
    on, _, off = next(line for line in said(capsys) if " On: " in line).partition(" Off: ")
    assert "the tiled head" in on and off.startswith("packing") and "<lambda>" in off


def test_it_can_be_turned_off(monkeypatch, capsys):
    quiet = train(Case("dpo", steps=1, options={"log_level": "error"}), patched=True)
    transformers.logging.set_verbosity_warning()
    assert said(capsys) == [] and "regraft/fast_path" in quiet.logs[0]
    monkeypatch.setenv("REGRAFT_DISABLE", "summary")
    run = train(Case("dpo", steps=1), patched=True)
    assert said(capsys) == [] and not any(name.startswith("regraft/") for name in run.logs[0])
    with pytest.raises(ValueError, match=r"use report\('dpo'\)"):
        regraft.report(run.trainer)


def test_the_report_gives_one_trainers_counts_and_puts_them_first(tmp_path):
    one, other = (build(Case("dpo", steps=n, evaluate=n == 2), tmp_path, patched=True) for n in (1, 2))
    alone = measure(one).report["dpo"].counts
    both = measure(other).report["dpo"].counts
    assert regraft.report(one.trainer)["dpo"].counts == alone
    assert regraft.report(other.trainer)["dpo"].counts == {name: both[name] - alone[name] for name in both}
    assert regraft.report("dpo")["dpo"].counts == both and "grpo" not in regraft.report("dpo")
    assert repr(regraft.report()).startswith("In this run:\ndpo: applied\n")
    with pytest.raises(ValueError, match=r"takes a trainer or its name \(grpo, "):
        regraft.report("ppo")


def test_what_only_the_reference_gains_is_not_listed_as_on(capsys):
    options = {"torch_compile": True, "torch_compile_backend": "eager"}
    with torch.compiler.set_stance("force_eager"):  # the wrapper is what counts, and tracing takes a minute
        train(Case("dpo", steps=1, options=options), patched=True)
    first, last = said(capsys)[-2:]
    assert " On: " not in first and "Partly on: packing, the tiled head" in first
    assert "(2 of 4 calls; the others: the model is compiled" in first
    assert "torch_compile" in first and "torch_compile" in last


@needs_tools
def test_a_tools_result_is_not_counted_as_decoded(tmp_path, capsys):
    converse(tmp_path, tools=[returning("x" * 100)])
    turns = len(THOUGHT + CALL) + len("Done.<|im_end|>") - 2 * (len("<|im_end|>") - 1)  # a token per byte
    assert f"; {2 * turns} tokens were decoded" in said(capsys)[-1]


@pytest.mark.skipif(not releases.has(releases.ROLLOUT_FUNC_WITHOUT_VLLM), reason="rollout_func needs vLLM")
def test_a_rollout_func_is_named_and_its_environments_tokens_are_not_counted(capsys):
    def rollout(prompts, trainer):
        row = {
            "prompt_ids": [5, 6],
            "completion_ids": [7, 8, 9],
            "logprobs": [0.0] * 3,
            "env_mask": [1, 0, 1],
        }
        return {name: [values] * len(prompts) for name, values in row.items()}

    train(Case("grpo", steps=1, accumulation=1, arguments={"rollout_func": rollout}), patched=True)
    first, last = said(capsys)[-2:]
    assert "the faster decoder, CUDA graphs (rollout_func generates)" in first
    assert "; 8 tokens were decoded" in last
