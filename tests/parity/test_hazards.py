"""Ways in which other speed patches for TRL have gone wrong. Each must give stock's run here."""

import dataclasses

import peft
import pytest
import trl

from parity.checks import TRL, each_trainer, every_trainer, same_run, same_run_or_refusal
from parity.vision import with_images
from regraft.trials import Case, Run, build, differences, measure, train, update_error
from regraft.trials.data import make_dataset, make_rows, make_tokenizer
from regraft.trials.models import load_model


def matters(stock, without):
    """The hazard must change stock's run, or ignoring it would pass as well."""
    assert update_error(stock, train(without, patched=False)) > 0.01


def test_temperature_applies_to_policy_old_policy_and_reference():
    same_run(
        Case("grpo", options={"temperature": 0.5, "beta": 0.5, "num_iterations": 2, "learning_rate": 0.2})
    )


@pytest.mark.parametrize(
    ("model_type", "traits", "plain"),
    [
        ("gemma2", {"final_logit_softcapping": 1.0}, {"final_logit_softcapping": None}),
        ("cohere", {"logit_scale": 0.3}, {"logit_scale": 1.0}),
        ("granite", {"logits_scaling": 3.0}, {"logits_scaling": 1.0}),
        ("mistral", {"sliding_window": 6}, {"sliding_window": None}),
    ],
)
def test_soft_caps_logit_scales_and_windows_hold(model_type, traits, plain):
    case = Case("dpo", model_type, traits, steps=1)
    stock, _ = same_run(case)
    matters(stock, case.but(traits=plain))


@pytest.mark.sampled(most=2)
@each_trainer(nightly=["rloo", "distillation"], without=["reward"])
@pytest.mark.parametrize(
    "lora", [{"target_modules": ["q_proj", "lm_head"]}, {"modules_to_save": ["lm_head"]}]
)
def test_an_adapted_head_gets_its_gradient_or_is_refused_as_by_stock(trainer, lora):
    case = Case(trainer, lora_options=lora, steps=1)
    refusal = "ValueError: Applying a PEFT adapter to `lm_head`" if "target_modules" in lora else None
    if runs := same_run_or_refusal(case, "packed", refusal, {}):
        trained = [name for name, weight in runs[1].trainer.model.named_parameters() if weight.requires_grad]
        assert "lm_head" in trained[-1]
        assert runs[1].update[-100:].any()


@pytest.mark.sampled(most=2)
@every_trainer
def test_uneven_lengths_under_accumulation_keep_the_denominator(trainer):
    same_run(Case(trainer, prompt=(1, 40), completion=(1, 30), accumulation=4, steps=1))


@pytest.mark.sampled(most=2)
@each_trainer(nightly=["rloo", "distillation"])
def test_left_padding_with_absolute_positions(trainer):
    same_run(Case(trainer, "gpt2", prompt=(1, 40), steps=1))


def test_the_auxiliary_loss_counts_a_shared_token_once_per_row():
    traits = {"output_router_logits": True, "router_aux_loss_coef": 2.0}
    case = Case("dpo", "mixtral", traits, lora=False, prompt=(20, 30), completion=(1, 4), steps=1)
    stock, _ = same_run(case)
    matters(stock, case.but(traits=traits | {"router_aux_loss_coef": 0.0}))


@pytest.mark.sampled(most=1)
@pytest.mark.parametrize("trainer", ["grpo", "dpo"])
def test_the_vision_encoder_runs_with_every_processor_key(trainer):
    case = with_images(Case(trainer, "llava_next", lora=False, accumulation=1))
    _, patched = same_run(case)
    start = dict(load_model(case).named_parameters())
    moved = [
        name for name, weight in patched.trainer.model.named_parameters() if not weight.equal(start[name])
    ]
    assert any("vision_tower" in name for name in moved)


@pytest.mark.sampled(most=1)
@pytest.mark.parametrize(
    ("trainer", "options"),
    [("dpo", {"label_smoothing": 0.3, "loss_type": "robust"}), ("kto", {"undesirable_weight": 2.5})],
)
def test_label_smoothing_and_class_weights_with_a_peft_reference(trainer, options):
    stock, _ = same_run(Case(trainer, options=options, steps=1))
    matters(stock, Case(trainer, steps=1))


@pytest.mark.sampled(most=1)
@each_trainer(nightly=["rloo", "distillation"], without=["sft", "reward", "distillation"])
def test_a_reference_that_is_a_second_adapter(trainer):
    from transformers import set_seed

    def run(patched):
        set_seed(0)
        adapter = peft.LoraConfig(
            r=4, target_modules="all-linear", task_type="CAUSAL_LM", init_lora_weights=False
        )
        case = Case(trainer, options={"beta": 0.3})
        model = peft.get_peft_model(load_model(case), adapter)
        if trainer == "dpo" and "ref_adapter_name" in {f.name for f in dataclasses.fields(trl.DPOConfig)}:
            model.add_adapter("reference", adapter)  # later releases make this copy themselves
            case = case.with_options(model_adapter_name="default", ref_adapter_name="reference")
        return train(case.but(arguments={"model": model, "peft_config": None}), patched=patched)

    stock, patched = run(False), run(True)
    assert differences(stock, patched) == []
    assert patched.report[trainer].counts["packed"]


def test_dora():
    same_run(Case("dpo", lora_options={"use_dora": True}, steps=1))


@pytest.mark.skipif(not hasattr(peft.LoraConfig, "alora_invocation_tokens"), reason="aLoRA is newer")
def test_an_adapter_that_starts_at_a_place_of_its_own_in_each_row():
    rows = [row | {"prompt": f"{row['prompt']} t100 t101 t9"} for row in make_rows(Case("dpo"), 8, seed=0)]
    same_run(Case("dpo", rows=rows, lora_options={"alora_invocation_tokens": [100, 101]}, steps=1), "rows")


@pytest.mark.skipif((0, 29) <= TRL.release < (1, 20), reason="stock may refuse virtual tokens")
def test_a_second_trainer_with_another_kind_of_adapter_on_the_same_model(tmp_path):
    def second_update(patched):
        first = measure(build(Case("dpo", steps=1), tmp_path, patched=patched)).trainer
        second = type(first)(
            model=first.model.merge_and_unload(),
            args=first.args,
            train_dataset=make_dataset(Case("dpo")),
            processing_class=first.processing_class,
            peft_config=peft.PromptTuningConfig(num_virtual_tokens=4, task_type="CAUSAL_LM"),
        )
        return measure(Run(Case("dpo"), second))

    stock, patched = second_update(False), second_update(True)
    assert differences(stock, patched) == []
    assert {"packed", "rows"} <= set(patched.report["dpo"].counts)


@pytest.mark.sampled(most=1)
@pytest.mark.parametrize("trainer", ["dpo", "kto"])
def test_empty_completions(trainer):
    rows = make_rows(Case(trainer), 8, seed=0)
    for row in rows[::2]:
        row["chosen" if trainer == "dpo" else "completion"] = ""
    _, patched = same_run(Case(trainer, rows=rows, steps=1))
    assert patched.update.isfinite().all()


def test_completions_that_truncation_removes():
    rows = make_rows(Case("dpo", prompt=(4, 30)), 8, seed=0)
    same_run(Case("dpo", rows=rows, steps=1, options={"max_length": 16, "truncation_mode": "keep_start"}))


def test_fully_masked_completions_leave_everything_finite():
    never_ends = {"mask_truncated_completions": True, "generation_kwargs": {"suppress_tokens": [1]}}
    stock, patched = (train(Case("grpo", options=never_ends), patched=side) for side in (False, True))
    assert not stock.update.any() and not patched.update.any()
    assert [entry["loss"] for entry in patched.logs] == [entry["loss"] for entry in stock.logs] == [0, 0]
    assert patched.report["grpo"].counts["packed"]


def test_a_tokenizer_that_pads_with_its_end_token():
    tokenizer = make_tokenizer(Case.vocabulary)
    tokenizer.pad_token = tokenizer.eos_token
    same_run(Case("grpo", chat=True, arguments={"processing_class": tokenizer}))


@pytest.mark.skipif(TRL.release < (0, 29), reason="`env_mask` is newer")
def test_tokens_from_a_tool_are_attended_but_not_trained_on():
    def rollout(prompts, trainer):
        prompt_ids = trainer.processing_class(text=prompts)["input_ids"]
        completion_ids = [[*range(10 + row, 16 + 2 * row), 1] for row in range(len(prompts))]
        return {
            "prompt_ids": prompt_ids,
            "completion_ids": completion_ids,
            "logprobs": [[-1.0] * len(ids) for ids in completion_ids],
            "env_mask": [
                [int(not 2 <= place < masked) for place in range(len(ids))] for ids in completion_ids
            ],
        }

    case = Case("grpo", arguments={"rollout_func": rollout}, options={"beta": 0.2})
    masked = 5
    stock, _ = same_run(case)
    masked = 0
    matters(stock, case)


@pytest.mark.sampled(most=1)
@pytest.mark.parametrize("trainer", ["dpo", "kto"])
def test_return_outputs_gives_what_stock_gives(trainer):
    def outputs(run):
        batch = run.trainer._prepare_inputs(next(iter(run.trainer.get_eval_dataloader())))
        loss, extra = run.trainer.compute_loss(run.trainer.model.eval(), batch, return_outputs=True)
        return loss.item(), {name: getattr(value, "shape", ()) for name, value in extra.items()}

    case = Case(trainer, steps=1, evaluate=True)
    loss, shapes = outputs(train(case, patched=False))
    assert outputs(train(case, patched=True)) == (pytest.approx(loss, rel=1e-4), shapes)
