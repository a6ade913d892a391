import dataclasses
import json

import pytest
import transformers
import trl

from parity.checks import TRAINERS, every_trainer, same_run_or_refusal
from parity.options import LOSS_TIERS, OFF_POLICY, VARIANTS, Variant, loss_types, reason_not_tried
from regraft.trials import Case
from regraft.trials.data import hash_reward

# In the default test run; the rest are slow.
QUICK = {
    "grpo": {"steps_per_generation", "top_entropy_quantile", "entropy_coef"},
    "dpo": {"ld_alpha", "use_weighting"},
    "kto": {"sync_ref_model"},
    "rloo": {"steps_per_generation"},
    "sft": {"padding_free", "completion_only_loss"},
    "reward": {"pad_token"},
    "distillation": set(),
}


def fields(config):
    return [field.name for field in dataclasses.fields(config)]


def options(trainer):
    return fields(getattr(trl, TRAINERS[trainer].config_class))


def variants(trainer):
    beside = {"grpo": OFF_POLICY, "dpo": {"label_smoothing": 0.1}}.get(trainer, {})
    for loss in loss_types(getattr(trl, TRAINERS[trainer].trainer_class)):
        yield "loss_type", Variant(loss, beside, tier=LOSS_TIERS.get(loss, "packed"))
    for option in options(trainer):
        yield from ((option, variant) for variant in VARIANTS[trainer].get(option, ()))


def cases():
    for trainer in TRAINERS:
        for option, variant in variants(trainer):
            marks = () if option in QUICK[trainer] else pytest.mark.slow
            yield pytest.param(
                trainer, option, variant, id=f"{trainer}-{option}-{variant.value}", marks=marks
            )


@pytest.mark.parametrize(("trainer", "option", "variant"), list(cases()))
def test_option(trainer, option, variant, row):
    row.update(trainer=trainer, name=option, value=json.dumps(variant.value))
    case = Case(trainer, lora=not variant.full, options={**variant.beside, option: variant.value})
    if case.spec.samples:
        case = case.but(
            rewards=[hash_reward(4), lambda completions, **_: [len(str(c)) % 3 for c in completions]]
        )
    else:
        case = case.but(accumulation=1)
    if option == "router_aux_loss_coef":
        case = case.but(model_type="mixtral")
    case = case.but(evaluate="eval_strategy" in case.options, chat=option == "chat_template_kwargs")
    same_run_or_refusal(case, variant.tier, variant.refusal, row)


@every_trainer
def test_no_option_is_overlooked(trainer, row):
    inherited = fields(transformers.TrainingArguments)
    own = [option for option in options(trainer) if option not in (*inherited, "loss_type")]
    left = {option: reason_not_tried(option) for option in own if option not in VARIANTS[trainer]}
    row.update(trainer=trainer, not_tried=left)
    assert [option for option, reason in left.items() if reason is None] == []
    if "loss_type" in options(trainer):
        assert len(loss_types(getattr(trl, TRAINERS[trainer].trainer_class))) >= 2
