"""What users write around a trainer gives stock's run, and costs only the optimizations that it could see."""

import contextlib
import functools
import logging
import sys
import traceback
from unittest import mock

import pytest
import torch
from torch.nn.utils import prune
from transformers import TemperatureLogitsWarper, TrainerCallback
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import regraft
from parity.checks import TRL, tier
from regraft.trials import Case, build, differences, measure
from regraft.trials.training import trained_weights

GRPO = Case("grpo", batch=2, accumulation=4, steps=1, lora=False, prompt=(20, 30), reward_levels=100)
GRPO = GRPO.with_options(loss_type="dr_grpo")
DPO, KTO = (Case(name, steps=1, lora=False) for name in ("dpo", "kto"))
SHARED = "passes shared by micro-batches"


@pytest.fixture
def same_run(tmp_path, caplog):
    """Gives the patched run, with the warnings that it brought as `said`."""

    def compare(case, change, train=measure):
        runs = []
        for patched in (False, True):
            run = build(case, tmp_path, patched=patched)
            change(run.trainer)
            caplog.clear()
            with caplog.at_level(logging.WARNING, "regraft"):
                runs.append(train(run))
        assert differences(*runs) == []
        run.said = [
            record.getMessage() for record in caplog.records if "regraft.harmless" in record.getMessage()
        ]
        return run

    return compare


def mixing_in(mixin):
    return lambda trainer: setattr(trainer, "__class__", type("Mine", (mixin, type(trainer)), {}))


def optimizations(run):
    counts = run.report["grpo"].counts
    return {
        "packed": tier(run) == "packed",
        "shared": SHARED in counts,
        "regrouped": "regrouped" in run.report["grpo-regroup"].counts,
        "decoded": "packed" in run.report["grpo-rollouts"].counts,
    }


def only_off(*names):
    return {name: name not in names for name in ("packed", "shared", "regrouped", "decoded")}


class Clipping:
    def training_step(self, *arguments, **options):
        loss = super().training_step(*arguments, **options)
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 0.05)
        return loss


class Halving(TrainerCallback):
    @torch.no_grad()  # a library's decorator does not make it the library's
    def on_substep_end(self, *_, model, **__):
        for weight in model.parameters():
            weight.grad /= 2


def clamp_gradients(trainer):
    for weight in trainer.model.parameters():
        weight.register_hook(lambda gradient: gradient.clamp(-2e-3, 2e-3))


def damp_as_accumulated(trainer):
    def damp(weight):
        weight.grad.mul_(0.5)

    for weight in trainer.model.parameters():
        weight.register_post_accumulate_grad_hook(damp)


def wrap_backward(trainer):
    backward = trainer.accelerator.backward
    trainer.accelerator.backward = lambda loss, **options: backward(loss.tanh(), **options)


def replace_the_loss(trainer):
    stock = trainer._compute_loss

    @functools.wraps(stock)
    def weighted(model, inputs):
        return stock(model, inputs) * inputs["completion_mask"].sum()

    trainer._compute_loss = weighted


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (mixing_in(Clipping), "Clipping.training_step, which overrides training_step"),
        (lambda trainer: trainer.add_callback(Halving), "Halving.on_substep_end, a callback"),
        (clamp_gradients, "clamp_gradients.<lambda>, a gradient hook"),
        (damp_as_accumulated, "damp_as_accumulated.damp, a gradient hook"),
        (wrap_backward, "which replaces the accelerator's backward"),
        (replace_the_loss, "replace_the_loss.weighted, which overrides _compute_loss"),
    ],
    ids=["override", "callback", "gradient hook", "accumulation hook", "backward", "set on the trainer"],
)
def test_code_that_sees_each_micro_batch_keeps_them_as_trl_made_them(change, named, same_run):
    run = same_run(GRPO, change)
    assert optimizations(run) == only_off("shared", "regrouped")
    [line] = run.said
    assert named in line and "regrouping" in line and "packing" not in line


@pytest.mark.parametrize(("length", "off"), [(6, ("shared", "regrouped")), (8, ())])
def test_a_loader_of_the_users_matters_if_an_epoch_ends_within_a_step(length, off, same_run):
    class Short:
        def get_train_dataloader(self):
            batches = list(super().get_train_dataloader())[:length]
            return torch.utils.data.DataLoader(batches, batch_size=None, collate_fn=list)

    assert optimizations(same_run(GRPO.but(steps=3 if off else 1), mixing_in(Short))) == only_off(*off)


@pytest.mark.skipif(TRL.release < (0, 27), reason="the mask is newer")
def test_an_override_of_a_method_that_the_loss_calls(same_run):
    class Relative:
        def get_off_policy_mask(self, advantages, *_, mask, **__):
            return (advantages >= advantages.mean()).to(mask.dtype)

    run = same_run(GRPO.with_options(off_policy_mask_threshold=0.5), mixing_in(Relative))
    assert not optimizations(run)["regrouped"] and "get_off_policy_mask" in run.said[0]


def by_width(module, _, output):
    return output * (1 + 3 / output.shape[1] ** 0.5) if module.training else output


def wrap_a_layer(trainer):
    mlp = trainer.model.model.layers[0].mlp
    forward = mlp.forward
    mlp.forward = lambda states: by_width(mlp, None, forward(states))


def compile_a_layer(trainer):
    layer = trainer.model.model.layers[0]
    layer.mlp = torch.compile(layer.mlp, backend="eager")


def wrap_a_layer_in_an_object(trainer):
    trainer.model.model.layers[0].mlp.forward = Wrapper(trainer.model.model.layers[0].mlp).forward


class Wrapper:
    def __init__(self, module):
        self.module, self.inner = module, module.forward

    def forward(self, states):
        return by_width(self.module, None, self.inner(states))


def hook_the_embeddings(trainer):
    trainer.model.get_input_embeddings().register_forward_hook(by_width)


def hook_a_backward_pass(trainer):
    trainer.model.model.norm.register_full_backward_pre_hook(lambda _, out: (out[0] / out[0].shape[1],))


@pytest.mark.parametrize(
    ("case", "change"),
    [
        (GRPO, hook_the_embeddings),
        (KTO, wrap_a_layer),
        (DPO, hook_a_backward_pass),
        (DPO, compile_a_layer),
        (DPO, wrap_a_layer_in_an_object),
    ],
    ids=lambda value: getattr(value, "trainer", None) or value.__name__,
)
def test_code_in_the_layers_sees_stocks_rows_and_the_head_stays_tiled(case, change, same_run):
    run = same_run(case, change)
    assert tier(run) == ("rows" if case is GRPO else "packed+rows")  # the reference has no such code
    assert len(run.said) == 1 and "the tiled head" not in run.said[0]


def test_a_hook_sees_no_trial_and_stocks_calls_in_stocks_order(same_run):
    seen = []

    def watch(trainer):
        seen.append(calls := [])
        trainer.model.get_input_embeddings().register_forward_pre_hook(
            lambda _, ids: calls.append(ids[0].tolist())
        )

    for case in (GRPO.with_options(num_iterations=2), KTO):
        same_run(case, watch)
        assert seen[-1] == seen[-2]


class Recording(torch.nn.Sequential):
    def forward(self, states):
        self.keep(output := super().forward(states))
        return output

    def keep(self, output):
        self.outputs.append(output)


def test_a_layer_that_keeps_what_it_sees_gets_stocks_calls_and_no_others(same_run):
    def penalise(trainer):
        layer, loss = trainer.model.model.layers[0], trainer.compute_loss
        layer.mlp = Recording(layer.mlp)
        layer.mlp.outputs = outputs = []
        trainer.compute_loss = lambda *a, **k: loss(*a, **k) + outputs.pop(0).square().mean()

    assert "Recording.forward, which keeps state" in same_run(DPO, penalise).said[0]


def test_an_attention_function_that_keeps_what_it_sees(same_run, monkeypatch):
    seen = []

    def watch(_):
        seen.append(shapes := [])

        def attend(module, query, *arguments, **options):
            shapes.append(query.shape)
            return sdpa_attention_forward(module, query, *arguments, **options)

        monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", attend)

    assert "which keeps state, as attention" in same_run(DPO, watch).said[0] and seen[0] == seen[1]


def test_a_layers_class_that_changes_in_the_middle_of_a_run_is_probed_again(same_run):
    def change_later(trainer):
        mlp = trainer.model.model.layers[0].mlp
        stock = type(mlp)
        mlp.__class__ = type("Changing", (stock,), {})

        class Changing(TrainerCallback):
            def on_step_end(self, *_, **__):
                type(mlp).forward = mixed

        def mixed(self, states):
            return stock.forward(self, states) + states.mean(1, keepdim=True)

        trainer.add_callback(Changing)

    assert tier(same_run(DPO.but(steps=2), change_later)) != "packed"


def test_pruning_and_a_plain_layer_of_the_users_cost_nothing(same_run):
    class Scaled(torch.nn.Sequential):
        def forward(self, states):
            parts = []
            parts.append(super().forward(states))
            return 2 * parts[0]

    def change(trainer):
        layer = trainer.model.model.layers[0]
        prune.l1_unstructured(layer.mlp.up_proj, "weight", 0.3)
        layer.mlp = Scaled(layer.mlp)

    run = same_run(DPO, change)
    assert tier(run) == "packed" and not run.said


def test_a_hook_on_the_head_that_comes_in_the_middle_of_a_run(same_run):
    class Adding(TrainerCallback):
        def on_step_end(self, _, state, *__, model, **___):
            if state.global_step == 1:
                model.lm_head.register_forward_hook(lambda _, __, logits: logits * 1.5)

    run = same_run(DPO.but(steps=2), lambda trainer: trainer.add_callback(Adding))
    assert tier(run) == "packed+stock" and "on lm_head" in run.said[0]


def test_rows_go_back_when_a_gradient_hook_comes_before_their_step(same_run):
    def add_later(trainer):
        class Adding(TrainerCallback):
            def on_step_end(self, _, state, *__, **___):
                if state.global_step == 1:
                    clamp_gradients(trainer)

        trainer.add_callback(Adding)

    run = same_run(GRPO.but(steps=2).with_options(steps_per_generation=8), add_later)
    assert run.report["grpo-regroup"].counts["regrouped"] == 1 and len(run.said) == 1


def cool_each_call(trainer):
    inner, calls = trainer.model.generate, []

    def cooling(*arguments, **options):
        calls.append(None)
        return inner(*arguments, **options, logits_processor=[TemperatureLogitsWarper(2.0 / len(calls))])

    trainer.model.generate = cooling
    return cooling


def test_a_wrapper_around_generate_gets_stocks_calls(same_run):
    run = same_run(GRPO.but(steps=2), cool_each_call)
    assert optimizations(run) == only_off("decoded") and "cool_each_call.cooling" in run.said[0]


def test_a_wrapper_around_a_part_of_generate_gets_no_trial(same_run):
    counts = []

    def count(trainer):
        counts.append(spy := mock.Mock(wraps=trainer.model._get_logits_processor))
        trainer.model._get_logits_processor = spy

    same_run(GRPO, count)
    assert [spy.call_count for spy in counts] == [1, 1]


def test_a_harmless_wrapper_around_generate_gets_no_trial_prompts(same_run):
    run = same_run(GRPO.but(steps=2), lambda trainer: regraft.harmless(cool_each_call(trainer)))
    assert optimizations(run) == only_off() and not run.said


def test_observers_and_what_is_declared_harmless_cost_nothing(same_run):
    logger = {"__name__": "wandb.integration.torch"}
    exec("def log(*_): pass", logger)

    @regraft.harmless
    class Counting:
        def training_step(self, *arguments, **options):
            return super().training_step(*arguments, **options)

    class Decorated:
        @regraft.harmless
        @torch.enable_grad()
        def compute_loss(self, *arguments, **options):
            return super().compute_loss(*arguments, **options)

    @regraft.harmless
    class Watching(TrainerCallback):
        def on_substep_end(self, *_, **__):
            pass

    class Logging(TrainerCallback):
        def on_log(self, *_, **__):
            pass

    class Timing(TrainerCallback):
        def on_substep_end(self, *_, **__):
            pass

    def observe(trainer):
        mixing_in(Counting)(trainer)
        mixing_in(Decorated)(trainer)
        trainer.add_callback(type("Derived", (Watching,), {}))
        trainer.add_callback(Logging)
        trainer.add_callback(regraft.harmless(Timing()))
        trainer.model.register_forward_hook(logger["log"])
        trainer.model.lm_head.weight.register_hook(logger["log"])
        trainer.model.model.norm.register_forward_hook(regraft.harmless(lambda *_: None))

    run = same_run(GRPO, observe)
    assert optimizations(run) == only_off() and not run.said


def test_what_cannot_be_declared_harmless_is_refused():
    with pytest.raises(TypeError, match="takes a function, a method, a class or a callback"):
        regraft.harmless("training_step")


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_training_again_after_an_interruption_between_micro_batches(micro_batches, same_run):
    @regraft.harmless  # it stands for Ctrl-C, which regraft cannot see coming
    class Interrupting(TrainerCallback):
        left = micro_batches

        def on_substep_end(self, *_, **__):
            self.left -= 1
            if self.left == 0:
                raise KeyboardInterrupt

    def twice(run):
        with contextlib.suppress(KeyboardInterrupt):
            run.trainer.train()
        return measure(run)

    run = same_run(GRPO.but(steps=2), lambda trainer: trainer.add_callback(Interrupting), twice)
    # Half a step in, pairs of micro-batches still share a step.
    assert run.report["grpo-regroup"].counts["regrouped"] == (1 if micro_batches == 1 else 3)


@pytest.mark.parametrize("place", ["probe.search", "generation.eligibility"])
def test_an_interruption_leaves_the_model_with_its_own_code_and_the_users(place, tmp_path, monkeypatch):
    def interrupt(*arguments):
        if any(frame.f_globals["__name__"].endswith(place) for frame, _ in traceback.walk_stack(None)):
            raise KeyboardInterrupt
        return silu(*arguments)

    def parts():
        return [
            (
                vars(module).get("forward"),
                dict(module._forward_hooks),
                [*map(id, module._parameters.values())],
            )
            for module in model.modules()
        ]

    trainer, silu = build(GRPO, tmp_path, patched=True).trainer, torch.nn.functional.silu
    model = trainer.model
    model.model.norm.register_forward_hook(regraft.harmless(lambda *_: None))
    before = parts()
    monkeypatch.setattr(torch.nn.functional, "silu", lambda states, **_: interrupt(states))
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert parts() == before and all(weight.requires_grad for weight in model.parameters())


def test_a_training_loop_of_the_users_own(tmp_path, caplog):
    weights = []
    for patched in (False, True):
        trainer = measure(build(GRPO, tmp_path, patched=patched)).trainer
        optimizer, batch = (
            torch.optim.SGD(trainer.model.parameters(), 0.1),
            next(iter(trainer.get_train_dataloader())),
        )
        for _ in range(4):
            optimizer.zero_grad()
            trainer.training_step(trainer.model, batch, 1)
            optimizer.step()
        weights.append(trained_weights(trainer.model))
    torch.testing.assert_close(*weights, atol=1e-5, rtol=0)
    assert "test_a_training_loop_of_the_users_own, which runs the steps itself" in caplog.text


def penalty(loss, model):
    [gradient] = torch.autograd.grad(loss, model.model.norm.weight, create_graph=True)
    return gradient.square().sum()


def test_a_gradient_penalty_is_stocks_or_an_error(same_run, tmp_path):
    class Penalised:
        def compute_loss(self, model, *arguments, **options):
            loss = super().compute_loss(model, *arguments, **options)
            [gradient] = torch.autograd.grad(loss, model.model.norm.weight, create_graph=True)
            return loss + gradient.square().sum()

    class Hidden:
        def compute_loss(self, model, *arguments, **options):
            loss = super().compute_loss(model, *arguments, **options)
            return loss + penalty(loss, model)

    if TRL.release < (1, 15):  # TRL's own head has no second derivative either
        assert "differentiates twice" in same_run(DPO.but(attention="eager"), mixing_in(Penalised)).said[0]
    run = build(DPO, tmp_path, patched=True)
    mixing_in(Hidden)(run.trainer)
    with pytest.raises(RuntimeError, match="REGRAFT_DISABLE=dpo"):
        measure(run)


@pytest.mark.parametrize("case", [GRPO.but(lora=True), DPO], ids=["grpo", "dpo"])
def test_a_loss_that_goes_backward_twice_through_one_graph(case, same_run):
    class Normalised:
        def compute_loss(self, model, *arguments, **options):
            loss = super().compute_loss(model, *arguments, **options)
            weight = next(weight for weight in model.parameters() if weight.requires_grad)
            [gradient] = torch.autograd.grad(loss, weight, retain_graph=True)
            return loss / (1 + gradient.norm())

    assert tier(same_run(case, mixing_in(Normalised))) == "packed"


def log_probs_of(trainer, inputs):
    ids, mask = (torch.cat([inputs[f"prompt_{x}"], inputs[f"completion_{x}"]], 1) for x in ("ids", "mask"))
    width = inputs["completion_ids"].shape[1]
    return trainer._get_per_token_logps_and_entropies(trainer.model, ids, mask, width)[0]


@pytest.mark.skipif(TRL.release < (0, 20), reason="the method has another name")
def test_a_loss_that_reads_log_probs_at_padding(same_run):
    class Unmasked:
        def _compute_loss(self, model, inputs):
            gap = log_probs_of(self, inputs) - inputs["ref_per_token_logps"]
            return super()._compute_loss(model, inputs) + gap.square().mean()

    run = same_run(GRPO.with_options(beta=0.1), mixing_in(Unmasked))
    assert tier(run) == ("packed" if TRL.release >= (1, 15) else "packed+rows")


@pytest.mark.skipif(TRL.release < (0, 20), reason="the method has another name")
def test_log_probs_that_the_user_asks_for_are_stocks_at_padding_too(tmp_path):
    found = []
    for patched in (False, True):
        trainer = measure(build(GRPO.but(batch=8, accumulation=1), tmp_path, patched=patched)).trainer
        [inputs] = trainer._buffered_inputs
        assert not inputs["completion_mask"].all()
        found.append(log_probs_of(trainer, inputs).detach())
    torch.testing.assert_close(*found, atol=1e-4, rtol=0)


@pytest.mark.skipif(TRL.release >= (1, 14), reason="TRL reads log-probs with other functions")
def test_a_function_put_in_place_of_trls_reader_of_logits(same_run, monkeypatch):
    def sharpen(trainer):
        module = sys.modules[type(trainer).__module__]
        monkeypatch.setattr(
            module,
            "selective_log_softmax",
            lambda logits, index: (2 * logits).log_softmax(-1).gather(-1, index[..., None])[..., 0],
        )

    assert same_run(DPO, sharpen).report["dpo"].counts["full logits"]
