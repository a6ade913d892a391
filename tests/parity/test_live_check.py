"""Layers that pass the probe and are wrong when packed. The live check must keep the run stock's."""

import random

import numpy as np
import pytest
import torch
from transformers import TrainerCallback

import regraft
from parity.checks import each_trainer, every_trainer, tier
from regraft.engine.kernels import rms_norm
from regraft.engine.probe import live, samples
from regraft.trials import Case, build, differences, measure, train
from regraft.trials.data import make_rows


def full(trainer, **changes):
    case = Case(trainer, lora=False, batch=2, accumulation=4, steps=2, reward_levels=100, prompt=(6, 40))
    return case.but(**changes)


@pytest.fixture
def same_run(tmp_path, caplog):
    def compare(case, change):
        runs = []
        for patched in (False, True):
            run = build(case, tmp_path, patched=patched)
            change(run.trainer)
            runs.append(measure(run))
        assert differences(*runs) == []
        run.said = [message for message in caplog.messages if "the live check found" in message]
        return run

    return compare


def with_mlps(model, then):
    """Each MLP's output becomes `then(mlp, states, output)`. `mlp.mix` is a trained weight of zeros."""
    for layer in model.model.layers:

        class Changed(type(layer.mlp)):
            def forward(self, states):
                return then(self, states, super().forward(states))

        layer.mlp.__class__ = Changed
        layer.mlp.mix = torch.nn.Parameter(torch.zeros(32, 32))


def pooled(mlp, states, output):
    return output + states.mean((0, 1)) @ mlp.mix


def in_training(mlp, states, output):
    return output * (1 + 3 * mlp.training / states.shape[1])


def on_long_rows(_, states, output):
    return output + states.mean(1, keepdim=True) * (states.shape[1] > 30)


def noisy(mlp, _, output):
    return output + 1e-6 * torch.randn_like(output) if mlp.training else output


@each_trainer(nightly=["rloo"])
def test_a_zero_weight_that_mixes_tokens_shows_before_it_has_moved(trainer, same_run):
    run = same_run(full(trainer), lambda built: with_mlps(built.model, pooled))
    assert "at step 1 the live check found" in run.said[0]
    assert run.report[live.TOPIC].counts["differed"] == 1


def test_a_fault_of_the_gradient_alone_that_begins_with_a_setting(same_run):
    def layer(mlp, states, output):
        mixed = states.mean((0, 1)) @ mlp.mix
        return output + (mixed - mixed.detach()) * mlp.pools

    def change(trainer):
        with_mlps(trainer.model, layer)
        for each in trainer.model.model.layers:
            each.mlp.pools = False

        class Later(TrainerCallback):
            def on_step_end(self, *_, **__):
                each.mlp.pools = True

        trainer.add_callback(Later)

    said = same_run(full("dpo", accumulation=1), change).said[0]
    assert "at step 2 the live check found that the gradient of model.layers.*.mlp.mix" in said


@pytest.mark.sampled
@pytest.mark.parametrize("trainer", ["grpo", "kto", "dpo"])
@pytest.mark.parametrize("layer", [in_training, on_long_rows, noisy])
def test_what_the_probe_cannot_see(trainer, layer, same_run):
    run = same_run(full(trainer, steps=1), lambda built: with_mlps(built.model, layer))
    assert "rows" in tier(run) and run.said


@pytest.mark.parametrize("draw", [random.random, np.random.rand], ids=["Python", "NumPy"])
def test_other_generators_are_watched_and_put_back(draw, same_run):
    def scaled(mlp, states, output):
        if not mlp.training:  # so that the probe does not see it
            return output
        return output * (1 + torch.tensor([draw() for _ in states])[:, None, None])

    run = same_run(full("dpo", steps=1, accumulation=1), lambda built: with_mlps(built.model, scaled))
    assert tier(run) != "packed" and "draws random numbers" in run.said[0]


def test_the_prompts_check_does_not_stand_for_the_old_policys(same_run):
    """The prompts are too short to show the layer, and it acts only without gradients."""

    def layer(mlp, states, output):
        return output if torch.is_grad_enabled() else on_long_rows(mlp, states, output)

    case = full("grpo", prompt=(3, 5), completion=(1, 40), batch=4, accumulation=1, generations=2)
    case = case.with_options(num_iterations=2, generation_kwargs={"min_new_tokens": 30})
    assert same_run(case, lambda built: with_mlps(built.model, layer)).said


def test_a_batch_that_is_much_wider_is_checked_whole_at_any_step(same_run):
    short, long = (
        make_rows(Case("dpo", prompt=span, completion=(1, 4)), 4, 0) for span in [(3, 6), (30, 40)]
    )
    case = full("dpo", rows=short + long, steps=3, accumulation=1).with_options(
        train_sampling_strategy="sequential"
    )
    assert "at step 3" in same_run(case, lambda built: with_mlps(built.model, on_long_rows)).said[0]


def test_a_setting_that_changes_is_checked_on_whole_rows(same_run):
    def change(trainer):
        with_mlps(trainer.model, lambda mlp, *given: on_long_rows(mlp, *given) if mlp.pools else given[1])
        for layer in trainer.model.model.layers:
            layer.mlp.pools = False

        class Later(TrainerCallback):
            def on_step_end(self, *_, **__):
                layer.mlp.pools = True

        trainer.add_callback(Later)

    assert "at step 2" in same_run(full("dpo", accumulation=1, prompt=(31, 40)), change).said[0]


def test_a_weight_that_a_layer_holds_elsewhere_gets_no_gradient_from_the_check(same_run):
    def change(trainer):
        norm = trainer.model.model.norm.weight
        with_mlps(trainer.model, lambda _, __, output: output * norm)

    run = same_run(full("dpo", steps=1), change)
    assert tier(run) == "packed" and run.report[live.TOPIC].counts["agreed"]


def test_each_call_of_train_starts_the_count_again(tmp_path):
    run = build(full("sft", steps=2, accumulation=1, prompt=(20, 24)), tmp_path, patched=True)
    counts = [measure(run).report[live.TOPIC].counts["agreed"] for _ in range(2)]
    assert counts == [2, 4]


def test_the_reference_is_checked_too(same_run):
    run = same_run(full("dpo", steps=1), lambda built: with_mlps(built.ref_model, on_long_rows))
    assert tier(run) == "packed+rows" and len(run.said) == 1


def test_a_layer_that_only_reads_its_mode_stays_packed(same_run):
    run = same_run(full("dpo"), lambda built: with_mlps(built.model, lambda m, _, x: x * (1 + m.training)))
    assert tier(run) == "packed" and not run.said and run.report[live.TOPIC].counts["agreed"]


def test_a_weight_that_is_set_in_the_middle_of_a_run(same_run):
    def change(trainer):
        with_mlps(trainer.model, pooled)
        mix = [layer.mlp.mix.requires_grad_(False) for layer in trainer.model.model.layers]

        class Later(TrainerCallback):
            def on_step_end(self, _, state, *__, **___):
                mix[0].data += torch.eye(32) * (state.global_step == 3)

        trainer.add_callback(Later)

    run = same_run(full("dpo", steps=4, accumulation=1), change)
    assert tier(run) == "packed+rows" and "at step 4 the live check found that its log-probs" in run.said[0]


def test_a_wrong_fused_layer_costs_only_the_fusion(same_run, monkeypatch):
    fused_forward = rms_norm.fused_forward

    def wrong_on_long_rows(module):
        forward = fused_forward(module)
        return forward and (lambda states: forward(states) * (1 + 0.1 * (states.shape[1] > 40)))

    monkeypatch.setattr("regraft.engine.kernels.fusion._MODULE_KINDS", {"norms": wrong_on_long_rows})
    run = same_run(full("dpo", steps=1, prompt=(41, 50)), lambda _: None)
    assert tier(run) == "packed" and "nothing is fused" in run.said[0]


@every_trainer
def test_it_changes_nothing_of_a_run_with_dropout(trainer, monkeypatch):
    """Bit for bit, so the random state, the gradients and the metrics are all as they were."""
    case = Case(
        trainer, lora_options={"lora_dropout": 0.2}, traits={"attention_dropout": 0.1}, accumulation=1
    )
    case = case.with_options(
        gradient_checkpointing=True, **({} if trainer == "sft" else {"disable_dropout": False})
    )
    checked = train(case, patched=True)
    assert set(checked.report[live.TOPIC].counts) == {"agreed"}
    monkeypatch.setattr(live, "check", lambda model, plan, *_: plan)
    unchecked = train(case, patched=True)
    assert torch.equal(checked.update, unchecked.update) and differences(checked, unchecked, 0) == []


def test_it_runs_at_powers_of_two_and_the_users_hooks_do_not_see_it(tmp_path, monkeypatch):
    run, steps, seen, take = (
        build(full("sft", steps=9, prompt=(20, 24)), tmp_path, patched=True),
        [],
        [],
        samples.take,
    )
    monkeypatch.setattr(
        samples, "take", lambda *given: steps.append(run.trainer.state.global_step + 1) or take(*given)
    )
    norm = run.trainer.model.model.norm
    norm.register_forward_hook(regraft.harmless(lambda *_: seen.append("forward")))
    norm.weight.register_hook(regraft.harmless(lambda _: seen.append("gradient")))
    measure(run)
    assert steps == [1, 2, 4, 8] and seen == ["forward", "gradient"] * 9 * 4


@pytest.mark.parametrize(("room", "outcome"), [(40, "agreed"), (0, "unknown")])
def test_without_memory_it_takes_fewer_tokens_or_says_that_it_could_not_run(
    room, outcome, monkeypatch, caplog
):
    read = samples.read

    def cramped(model, rows, *others):
        if rows.input_ids.numel() > room:
            raise torch.OutOfMemoryError("no room")
        return read(model, rows, *others)

    monkeypatch.setattr(samples, "read", cramped)
    run = train(full("sft", steps=1, prompt=(30, 40)), patched=True)
    assert tier(run) == "packed" and run.report[live.TOPIC].counts == {outcome: 1}
    assert ("could not be made" in caplog.text) == (outcome == "unknown")
