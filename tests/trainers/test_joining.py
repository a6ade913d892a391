"""Micro-batches share a pass, and passes share a prompt. The run stays stock's."""

import dataclasses

import pytest
import torch
from transformers import TrainerCallback

import regraft
from parity.checks import each_trainer, same_run
from regraft.engine.attention.packed import TrainedPrefix
from regraft.engine.scoring import headroom
from regraft.trainers.shared import joining
from regraft.trainers.shared.joining import MICRO_BATCHES
from regraft.trainers.shared.optimizations import SHARED_PASSES, SHARED_PROMPTS, SPENDING_PASSES
from regraft.trials import Case, build, differences, measure, train
from regraft.trials.data import make_dataset


def checkpointed(reentrant=False):
    return {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}


DPO = Case("dpo", batch=1, accumulation=4)
ONE_ROW = Case("grpo", batch=1, accumulation=4, steps=1, prompt=(40, 48), completion=(1, 16), reward_levels=3)


def counts_of(case):
    return same_run(case)[1].report[case.trainer].counts


@each_trainer(nightly=("rloo", "sft", "reward"), without=("distillation",))
def test_spare_memory_joins_a_whole_step_after_the_first(trainer, as_gpu):
    counts = counts_of(Case(trainer, batch=2, accumulation=3, generations=2, options=checkpointed()))
    calls = {"dpo": 2, "kto": 4}.get(trainer, 1)  # of the policy and the reference, in a micro-batch
    assert (counts[SHARED_PASSES], counts[MICRO_BATCHES]) == (calls, 3 * calls)


def test_without_spare_memory_dpo_joins_nothing(as_gpu, monkeypatch):
    monkeypatch.setenv("REGRAFT_SPARE_MEMORY", "0")
    assert not train(DPO, patched=True).report["dpo"].counts.keys() & {SHARED_PASSES, SPENDING_PASSES}


@pytest.mark.sampled(most=1)
@pytest.mark.parametrize("trainer", ["dpo", "sft"])
def test_a_pass_holds_no_more_tokens_than_it_may(trainer, as_gpu, monkeypatch, tmp_path):
    monkeypatch.setattr(headroom, "most_tokens", lambda _, stock_tokens: max(stock_tokens, 140))
    case, sizes = Case(trainer, batch=2, accumulation=6, lora=False), []
    stock, run = train(case, patched=False), build(case, tmp_path, patched=True)

    def record(_, inputs):
        sizes.extend([inputs[0].numel()] * run.trainer.state.global_step)

    run.trainer.model.get_input_embeddings().register_forward_pre_hook(regraft.harmless(record))
    assert differences(stock, measure(run)) == []
    assert 80 < max(sizes) <= 140 and run.report[trainer].counts[SHARED_PASSES] >= 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        Case("sft", batch=1, accumulation=2).with_options(packing=True, max_length=48),
        Case("sft", batch=2, accumulation=2).with_options(padding_free=True, max_length=None),
        DPO.with_options(max_length=28, use_weighting=True),
        DPO.with_options(precompute_ref_log_probs=True),
        DPO.but(model_type="lfm2", traits={"layer_types": ["conv", "full_attention"]}),
        Case("grpo", batch=2, accumulation=4).with_options(loss_type="bnpo", beta=0.1),
    ],
    ids=["packing", "padding-free", "truncated", "precomputed", "convolution", "not regrouped"],
)
def test_options_that_change_the_rows(case, as_gpu):
    assert counts_of(case.but(steps=3))[SHARED_PASSES]


@pytest.mark.sampled(most=1)
@pytest.mark.parametrize("trainer", ["dpo", "sft", "kto", "grpo"])
@pytest.mark.parametrize("model_type", ["mixtral", "qwen3_moe"])
def test_each_micro_batch_keeps_its_own_balancing_loss(model_type, trainer, as_gpu):
    traits = {"output_router_logits": trainer != "grpo", "router_aux_loss_coef": 0.5}
    case = Case(trainer, model_type, traits, batch=2, accumulation=2, lora=False)
    stock, patched = same_run(case)
    assert patched.report[trainer].counts[SHARED_PASSES] >= {"dpo": 2, "kto": 4}.get(trainer, 1)
    assert trainer == "grpo" or stock.logs[1]["aux_loss"] > 0


@pytest.mark.slow
def test_grpos_reference_scores_all_groups_at_once(as_gpu):
    counts = counts_of(Case("grpo", batch=2, accumulation=4, generations=2).with_options(beta=0.1))
    assert counts["packed"] == (4 + 4) + (4 + 1)


def test_a_call_that_was_not_foreseen_loses_no_gradient(as_gpu, monkeypatch):
    def third_is_wrong(job, foresight, coming, number):
        part = foresee(job, foresight, coming, number)
        return dataclasses.replace(part, input_ids=part.input_ids.flip(1)) if part and number == 2 else part

    foresee = joining._part
    monkeypatch.setattr(joining, "_part", third_is_wrong)
    stock, patched = train(DPO, patched=False), train(DPO, patched=True)
    assert differences(stock, patched) == []
    assert patched.report["dpo"].counts[MICRO_BATCHES] > 2 * 4  # the policy's second pass takes the last two


@pytest.mark.slow
@pytest.mark.parametrize(
    ("event", "flag"),
    [
        ("on_step_begin", "should_epoch_stop"),
        ("on_step_begin", "should_training_stop"),
        ("on_substep_end", "should_epoch_stop"),
        ("on_substep_end", "should_training_stop"),
    ],
)
def test_a_step_that_a_callback_cuts_short_has_its_gradient_as_the_epoch_ends(event, flag, as_gpu, tmp_path):
    class Ending(TrainerCallback):
        seen = None

        def end(self, _, state, control, **__):
            if state.global_step == 1 and self.seen is None:
                setattr(control, flag, True)

        def on_epoch_end(self, *_, model, **__):
            if self.seen is None:
                self.seen = torch.cat([x.grad.flatten() for x in model.parameters() if x.requires_grad])

    setattr(Ending, event, regraft.harmless(Ending.end))
    runs, callbacks = [], [Ending(), Ending()]
    for patched, callback in zip((False, True), callbacks, strict=True):
        run = build(DPO.but(rows=make_dataset(DPO).to_list(), steps=3), tmp_path, patched=patched)
        run.trainer.add_callback(callback)
        runs.append(measure(run))
    assert differences(*runs) == [] and run.report["dpo"].counts[SHARED_PASSES] >= 2
    torch.testing.assert_close(callbacks[1].seen, callbacks[0].seen, rtol=1e-3, atol=1e-5)


def test_code_between_micro_batches_turns_both_off_and_is_named(as_gpu, tmp_path):
    class Reading(TrainerCallback):
        def on_substep_end(self, *_, model, **__):
            assert all(weight.grad.any() for weight in model.parameters() if weight.requires_grad)

    run = build(DPO, tmp_path, patched=True)
    run.trainer.add_callback(Reading)
    report = measure(run).report["dpo"]
    assert not report.counts.keys() & {SHARED_PASSES, SPENDING_PASSES}
    [note] = (note for note in report.notes if "Reading.on_substep_end" in note)
    assert "sharing a pass between micro-batches, using spare memory in an update" in note


@pytest.mark.sampled(most=2)
@pytest.mark.parametrize(
    "changes",
    [
        {"options": checkpointed()},
        {"options": checkpointed(reentrant=True), "lora": False},
        {"options": {"beta": 0.1}},
        {"model_type": "mistral", "traits": {"sliding_window": 20}},
        {"model_type": "gpt2", "traits": dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)},
        {"attention": "eager", "lora_options": {"target_modules": ["o_proj"]}},
    ],
    ids=["checkpointed", "reentrant", "plain", "window", "absolute positions", "frozen keys"],
)
def test_a_batch_of_one_row_shares_its_prompt(changes):
    counts = counts_of(ONE_ROW.but(**changes))
    assert counts[SHARED_PROMPTS] == 1


@pytest.mark.slow
def test_a_prompts_gradient_is_that_of_the_keys_that_dropout_gave(monkeypatch):
    """The second pass over each span of the prompt must compute what the first has cached."""
    extended, cached, compared = TrainedPrefix.extended, {}, []

    def comparing(cache, module, which, own, reused):
        if cache.span and (first := cached.setdefault((module, which, cache.span.start), own)) is not own:
            compared.append(torch.allclose(first, own, atol=1e-5))
        return extended(cache, module, which, own, reused)

    monkeypatch.setattr(TrainedPrefix, "extended", comparing)
    train(ONE_ROW.but(lora_options={"lora_dropout": 0.3}), patched=True)
    assert compared and all(compared)


@pytest.mark.slow
def test_a_prompt_whose_keys_would_not_fit_is_computed_again_and_that_is_said():
    case = ONE_ROW.but(traits={"num_key_value_heads": 4, "head_dim": 128}, layers=6, options=checkpointed())
    report = train(case, patched=True).report["grpo"]
    assert SHARED_PROMPTS not in report.counts
    assert any("would need more memory than stock's pass" in note for note in report.notes)
