"""Each optimization really happens, and the run is stock's."""

import dataclasses
import itertools
import weakref

import pytest
import torch
from packaging.version import Version

import regraft
from features.controls.oracle import RELEASE
from regraft.engine.attention.packed import PrefixCache
from regraft.engine.scoring import cost_model
from regraft.trainers.kto import hooks as kto
from regraft.trials import Case, build, differences, measure, train, train_both
from regraft.upstream import losses

GRPO = Case("grpo", reward_levels=1000).with_options(loss_type="dr_grpo")
SMALL = GRPO.but(batch=1, accumulation=8, prompt=(20, 30), completion=(1, 4))
CHECKPOINTED = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}}


def same_run(case):
    stock, patched = train_both(case)
    assert differences(stock, patched) == []
    return patched.report


@pytest.mark.sampled(most=2)
@pytest.mark.parametrize("lora", [True, False])
@pytest.mark.parametrize("options", [{}, {"precompute_ref_log_probs": True}], ids=str)
def test_ktos_kl_rows_share_their_prompts(lora, options):
    counts = same_run(Case("kto", lora=lora, evaluate=True, options=options))["kto"].counts
    borrowed, joined = counts["passes that borrowed their prompts"], counts["passes shared with the KL rows"]
    assert borrowed and joined and (borrowed + joined) * 2 == counts["packed"]


@pytest.mark.parametrize(
    ("changes", "joined"),
    [
        ({"lora": False, "options": CHECKPOINTED}, 2),
        ({"model_type": "qwen3_moe", "lora": False, "traits": {"router_aux_loss_coef": 0.0}}, 1),
    ],
    ids=["dense", "experts"],
)
def test_ktos_kl_rows_join_a_pass_with_gradients_unless_it_has_experts(changes, joined, monkeypatch):
    monkeypatch.setattr(cost_model.Sizes, "joins", lambda *_: True)
    counts = same_run(Case("kto", accumulation=1, **changes))["kto"].counts
    assert counts["passes shared with the KL rows"] == 2 * joined


def test_kl_rows_that_were_not_foreseen_have_a_pass_of_their_own(monkeypatch):
    def other_completions(*arguments):
        batch = foresee(*arguments)
        return dataclasses.replace(batch, input_ids=batch.input_ids.masked_fill(batch.scored != 0, 5))

    foresee = kto._other_half
    monkeypatch.setattr(kto, "_other_half", other_completions)
    monkeypatch.setattr(cost_model.Sizes, "joins", lambda *_: True)
    assert "passes shared with the KL rows" not in same_run(Case("kto", steps=1))["kto"].counts


def test_precomputed_reference_log_probs_are_packed():
    case = Case("dpo", steps=1, options={"precompute_ref_log_probs": True})
    counts = same_run(case)["dpo"].counts
    assert counts["packed"] == 2 + 2 and "stock" not in counts  # the reference's batches, then the policy's


def test_groups_come_back_together_only_within_an_optimizer_step():
    assert same_run(GRPO.with_options(steps_per_generation=4))["grpo-regroup"].counts == {"regrouped": 1}
    assert same_run(GRPO.with_options(steps_per_generation=3, num_iterations=2))["grpo-regroup"].counts == {}


def test_an_epoch_may_end_inside_an_optimizer_step():
    rows = [{"prompt": " ".join(f"t{10 + 7 * row + i}" for i in range(9))} for row in range(6)]
    case = GRPO.but(rows=rows, accumulation=4, steps=4).with_options(steps_per_generation=6)
    assert same_run(case)["grpo-regroup"].counts == {"regrouped": 2}


def test_a_loss_that_depends_on_the_split_is_not_regrouped():
    report = same_run(GRPO.with_options(loss_type="bnpo"))
    assert report["grpo-regroup"].counts == {}
    assert "bnpo" in report["grpo-regroup"].notes[0]
    assert report["grpo"].counts["packed"] == 4


@pytest.mark.sampled(most=2)
@pytest.mark.parametrize("options", [{}, CHECKPOINTED, {"beta": 0.1, "num_iterations": 2}], ids=str)
def test_small_micro_batches_share_a_prompt(options):
    counts = same_run(SMALL.but(batch=2, accumulation=4).with_options(**options))["grpo"].counts
    assert counts["passes shared by micro-batches"] == 4
    assert counts["computed tokens"] < 0.4 * counts["padded tokens"]


def test_a_shared_pass_is_never_larger_than_stocks_micro_batch(tmp_path):
    run, sizes = build(SMALL.but(prompt=(4, 30), completion=(1, 10)), tmp_path, patched=True), []

    def record(_, inputs):
        if run.trainer.state.global_step and torch.is_grad_enabled():  # past the probe
            sizes.append(inputs[0].numel())

    run.trainer.model.get_input_embeddings().register_forward_pre_hook(regraft.harmless(record))
    measure(run)
    widest = max(
        part["prompt_ids"].shape[1] + part["completion_ids"].shape[1] for part in run.trainer._buffered_inputs
    )
    assert len(sizes) < 8
    assert max(sizes) <= widest


def test_rows_without_advantage_get_no_backward_pass_unless_the_kl_term_needs_one():
    case = GRPO.but(
        batch=8,
        accumulation=1,  # so that the logged entropy is compared too
        rewards=[
            lambda prompts, completions, **_: [
                len(p) % 2 * len(c) for p, c in zip(prompts, completions, strict=True)
            ]
        ],
    )
    assert same_run(case)["grpo"].counts["rows without a backward pass"] >= 4
    assert "rows without a backward pass" not in same_run(case.with_options(beta=0.1))["grpo"].counts


@pytest.mark.sampled(most=1)
@pytest.mark.parametrize("lora", [True, False])
def test_adamw_takes_its_momentum_step_when_a_whole_step_is_uniform(lora):
    def run(patched, steps):
        calls = []

        def first_step_only(completions, **_):
            calls.append(1)
            return [float(i % 3) if len(calls) == 1 else 0.0 for i in range(len(completions))]

        case = GRPO.but(lora=lora, steps=steps, rewards=[first_step_only])
        return train(case.with_options(optim="adamw_torch", adam_epsilon=1e-4), patched=patched)

    stock, patched = run(False, 2), run(True, 2)
    assert differences(stock, patched) == []
    assert patched.report["grpo"].counts["rows without a backward pass"] >= 8
    assert patched.update.norm() > 1.5 * run(True, 1).update.norm()


def test_an_unknown_loss_type_runs_stock_and_says_so(monkeypatch):
    monkeypatch.setattr(losses, "grpo", frozenset)
    report = same_run(GRPO)
    assert report["grpo"].counts == {"stock": 4}
    assert "loss type 'dr_grpo'" in report["grpo"].notes[0]
    monkeypatch.setenv("REGRAFT_STRICT", "1")
    with pytest.raises(regraft.RegraftError, match="loss type 'dr_grpo'"):
        train(GRPO, patched=True)


@pytest.mark.parametrize("trainer", ["grpo", "dpo"])
def test_padded_rows_keep_stocks_dropout_draws(trainer):
    case = GRPO if trainer == "grpo" else Case("dpo")
    report = same_run(case.but(model_type="bloom", traits={"hidden_dropout": 0.2}))
    assert report[trainer].counts["rows"] and not report["grpo-regroup"].counts
    assert any("dropout is on" in note for note in report[trainer].notes)


def test_a_model_that_draws_a_number_in_each_pass_makes_stocks_passes():
    case = SMALL.but(model_type="opt", batch=2, accumulation=4, reward_levels=2).with_options(
        num_iterations=2
    )
    counts = same_run(case.but(steps=4))["grpo"].counts
    assert counts["packed"] == 24  # each of the 16 micro-batches, and half of them for the old policy


@pytest.mark.sampled(most=1)
@pytest.mark.parametrize(
    "options", [{"steps_per_generation": 8}, {"num_iterations": 2, "beta": 0.1}], ids=str
)
def test_off_policy_metrics_are_those_of_stocks_micro_batches(options):
    case = GRPO.but(batch=2, accumulation=4).with_options(learning_rate=0.3, epsilon=0.05, **options)
    stock, patched = train_both(case)
    assert differences(stock, patched) == [] and patched.report["grpo-regroup"].counts["regrouped"]
    assert stock.logs[1]["clip_ratio/region_mean"] > 0
    for wanted, found in zip(stock.logs, patched.logs, strict=True):
        names = [name for name in wanted if name.startswith(("clip_ratio", "entropy", "kl"))]
        assert [found[name] for name in names] == pytest.approx([wanted[name] for name in names], abs=1e-4)


@pytest.mark.skipif(Version("1.0") > RELEASE, reason="this loss type came later")
def test_cispo_logs_stocks_clip_ratio_where_it_clips_on_policy():
    case = GRPO.but(batch=2, accumulation=4, completion=(1, 8)).with_options(loss_type="cispo")
    stock, patched = train_both(case.with_options(epsilon_high=0.2))
    assert differences(stock, patched) == [] and patched.report["grpo-regroup"].counts["regrouped"]
    found, wanted = ([entry["cispo_clip_ratio"] for entry in run.logs] for run in (patched, stock))
    assert all(wanted) and found == pytest.approx(wanted)


def test_off_policy_a_micro_batch_of_masked_rows_is_logged_at_stocks_width():
    """TRL may cut it to one column, and then counts it in `clip_ratio/high_max`."""
    case = GRPO.but(batch=2, accumulation=4, completion=(1, 4)).with_options(
        learning_rate=0.3, epsilon=0.02, num_iterations=2, mask_truncated_completions=True
    )
    stock, patched = train_both(case)
    assert any(not part["completion_mask"].any() for part in stock.trainer._buffered_inputs)
    found, wanted = (run.logs[1]["clip_ratio/high_max"] for run in (patched, stock))
    assert patched.report["grpo-regroup"].counts["regrouped"] and wanted != 0
    assert found == pytest.approx(wanted, nan_ok=True)


@pytest.mark.sampled(most=3)
@pytest.mark.parametrize("options", [{}, {"loss_type": "apo_zero_unpaired"}], ids=str)
@pytest.mark.parametrize("refused", [None, 0, 1])
def test_no_keys_of_kto_last_into_the_backward_pass(refused, options, tmp_path, monkeypatch):
    run, stores, calls = build(Case("kto", options=options), tmp_path, patched=True), [], itertools.count()
    make, backward = PrefixCache.for_prefixes, run.trainer.accelerator.backward

    def watched(*arguments):
        stores.append(weakref.ref(store := make(*arguments)))
        return store

    def checked(*args, **kwargs):
        assert not any(store() for store in stores)
        backward(*args, **kwargs)

    monkeypatch.setattr(PrefixCache, "for_prefixes", watched)
    monkeypatch.setattr(cost_model.Sizes, "joins", lambda *_: False)
    monkeypatch.setattr(kto.losses, "unknown", lambda *_: "of a test" if next(calls) % 2 == refused else None)
    run.trainer.accelerator.backward = checked
    assert measure(run).report["kto"].counts["packed"]
    assert bool(stores) is (not options and refused != 0)


@pytest.mark.sampled(most=1)
@pytest.mark.parametrize("options", [{}, {"num_iterations": 2, "beta": 0.1}], ids=str)
def test_rows_are_grouped_without_torchs_unique(options, monkeypatch):
    monkeypatch.delattr(torch, "unique")  # by rows, older releases lack it on MPS
    report = same_run(SMALL.but(batch=2, accumulation=4).with_options(**options))
    assert (
        report["grpo-regroup"].counts["regrouped"] and report["grpo"].counts["passes shared by micro-batches"]
    )
