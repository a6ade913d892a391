import functools

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from trl.models import utils

import regraft
import tiny


def state(model):
    """All that can be seen of it, its logits included."""
    with torch.no_grad():
        logits = model(input_ids=torch.arange(5)[None]).logits
    flags = [
        {name: repr(value) for name, value in vars(module).items() if "adapter" in name}
        for module in model.modules()
    ]
    return flags, [weight.requires_grad for weight in model.parameters()], logits.tolist()


def lora(**options):
    model = tiny.model(lora=options)
    model.add_adapter("other", LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
    return model


def with_a_partial_forward():
    class Partial(torch.nn.Identity):
        forward = functools.partialmethod(torch.nn.Identity.forward)

    model = lora()
    model.base_model.model.model.norm = Partial()
    return model


def freeze_one(model):
    next(weight for weight in model.parameters() if weight.requires_grad).requires_grad_(False)


def nest(model):
    with model.disable_adapter():
        pass


def fail(model):
    raise KeyError


def history(model, before_third, inside_third):
    seen = []
    for turn in range(5):
        before_third(model) if turn == 2 else None
        try:
            with model.disable_adapter():
                seen.append(state(model))
                inside_third(model) if turn == 2 else None
        except KeyError:
            seen.append("raised")
        seen.append(state(model))
    return seen


def nothing(model):
    pass


@pytest.mark.parametrize(
    ("make", "before", "inside", "remembered"),
    [
        (lora, nothing, nothing, 4),
        (lambda: lora(modules_to_save=["lm_head"]), nothing, nothing, 4),
        (lora, freeze_one, nothing, 1),
        (lora, lambda model: model.set_adapter("other"), nothing, 1),
        (lora, lambda model: model.merge_adapter(), nothing, 1),
        (lora, lambda model: model.base_model.disable_adapter_layers(), nothing, 1),
        (lora, nothing, lambda model: model.set_adapter("other"), 2),
        (lora, nothing, nest, 2),
        (lora, nothing, lambda model: next(model.parameters()).requires_grad_(True), 2),
        (lambda: lora(modules_to_save=["lm_head"]), nothing, lambda model: model.set_adapter("other"), 2),
        (with_a_partial_forward, nothing, nothing, 4),
        (lora, nothing, fail, 4),
        (
            lambda: get_peft_model(
                tiny.model(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
            ),
            nothing,
            nothing,
            0,
        ),
    ],
)
def test_every_state_is_the_one_that_peft_leaves(make, before, inside, remembered):
    stock = history(make(), before, inside)
    regraft.patch()
    assert history(make(), before, inside) == stock
    assert regraft.report()["reference-switch"].counts.get("adapters switched from memory", 0) >= remembered


def test_an_untrained_switch_of_checkpointing_runs_as_it_is(monkeypatch):
    regraft.patch()
    monkeypatch.setattr("regraft.upstream.bodies.untrained", lambda *_: ("disable_gradient_checkpointing",))
    model = tiny.model(lora={})
    model.gradient_checkpointing_enable()
    for _ in range(3):
        with torch.no_grad(), utils.disable_gradient_checkpointing(model):
            assert not model.is_gradient_checkpointing
    outcome = regraft.report()["reference-switch"]
    assert "checkpointing switched from memory" not in outcome.counts
    assert any("this TRL's disable_gradient_checkpointing" in note for note in outcome.notes)


def test_checkpointing_is_left_as_trl_leaves_it():
    def seen(model):
        owners = [module for module in model.modules() if hasattr(module, "gradient_checkpointing")]
        return [
            module.gradient_checkpointing and module._gradient_checkpointing_func.keywords
            for module in owners
        ]

    def states():
        model, found = tiny.model(lora={}), []
        for turn, reentrant in enumerate([False, False, False, False, True, True]):
            if turn in (0, 2):
                model.gradient_checkpointing_enable({"use_reentrant": True})
            with torch.no_grad(), utils.disable_gradient_checkpointing(model, {"use_reentrant": reentrant}):
                found.append(seen(model))
            found.append(seen(model))
        return found

    stock = states()
    regraft.patch()
    assert states() == stock and not any(stock[2]) and all(stock[3])
    assert regraft.report()["reference-switch"].counts["checkpointing switched from memory"] == 3
