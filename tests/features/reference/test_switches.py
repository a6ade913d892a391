import functools

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from peft.tuners.lora import Linear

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


def replays():
    return regraft.report()["reference-switch"].counts.get("adapters switched from memory", 0)


def nothing(model):
    pass


@pytest.mark.sampled(most=5)
@pytest.mark.parametrize(
    ("make", "before", "inside", "remembered"),
    [
        (lora, nothing, nothing, 4),
        (lambda: lora(modules_to_save=["lm_head"]), nothing, nothing, 3),
        (lora, freeze_one, nothing, 1),
        (lora, lambda model: model.set_adapter("other"), nothing, 1),
        (lora, lambda model: model.merge_adapter(), nothing, 1),
        (lora, lambda model: model.base_model.disable_adapter_layers(), nothing, 1),
        (lora, nothing, lambda model: model.set_adapter("other"), 2),
        (lora, nothing, nest, 2),
        (lora, nothing, lambda model: next(model.parameters()).requires_grad_(True), 2),
        (lambda: lora(modules_to_save=["lm_head"]), nothing, lambda model: model.set_adapter("other"), 2),
        (lambda: tiny.model(lora={"trainable_token_indices": [1, 2]}), nothing, nothing, 3),
        (lambda: tiny.model(lora={"use_dora": True}), nothing, nothing, 3),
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
    assert replays() >= remembered


@pytest.mark.parametrize("tied", [False, True])
def test_the_reference_never_sees_trained_tokens(tied):
    model = tiny.model(lora={"trainable_token_indices": [1, 2, 3]}, tie_word_embeddings=tied)
    base = state(tiny.model(tie_word_embeddings=tied))[2]
    regraft.patch()
    for _ in range(5):
        with model.disable_adapter():
            assert state(model)[2] == base
        for weight in model.parameters():
            weight.data += weight.requires_grad
    assert replays() >= 3


def swap_a_buffer(layer, enabled):
    layer.base_layer.register_buffer("extra", torch.tensor([enabled]))


def shift_a_weight(layer, enabled):
    with torch.no_grad():
        layer.base_layer.weight += -1 if enabled else 1


def flag_a_child(layer, enabled):
    layer.base_layer.has_adapter_on = enabled


def set_another_flag(layer, enabled):
    layer.is_adapter_idle = not enabled


@pytest.mark.parametrize(
    ("effect", "is_replayed"),
    [(set_another_flag, True), (swap_a_buffer, False), (shift_a_weight, False), (flag_a_child, False)],
)
def test_what_another_peft_also_does_is_replayed_or_left_to_it(effect, is_replayed, monkeypatch):
    own = Linear.enable_adapters

    def enable_adapters(self, enabled):
        own(self, enabled)
        effect(self, enabled)

    monkeypatch.setattr(Linear, "enable_adapters", enable_adapters)
    stock = history(lora(), nothing, nothing)
    regraft.patch()
    assert history(lora(), nothing, nothing) == stock
    assert bool(replays()) == is_replayed
