import dataclasses
import math
import pickle
from types import SimpleNamespace

import pytest
import trl
from accelerate import Accelerator

import regraft
from features.controls.oracle import OTHER, TOKENIZER, TRL_FIELDS, VARIED, observe, prepare, scripted
from regraft.controls import options
from regraft.features.controls import support
from regraft.trials import Case, differences, measure, train_both
from regraft.trials.data import make_dataset
from regraft.trials.models import load_model

NUMBERS = {  # two valid values at the edges, then invalid ones
    "advantage_clip": ([1e-9, 7], [0, -1.0, math.inf]),
    "replay_buffer_size": ([1, 1_000_000], [0, 1_000_001, 2.5]),
    "ref_model_ema_alpha": ([1e-9, 1], [0.0, 1.0001]),
    "tis_threshold": ([1e-9, 100], [0.0, 100.5]),
    "off_policy_mask_threshold": ([0, 5.0], [-1e-9]),
}


def config(kind="GRPOConfig", **fields):
    return getattr(regraft, kind)(
        **{"output_dir": "unused", "use_cpu": True, "bf16": False, "beta": 0.1} | fields
    )


@pytest.mark.parametrize("name", NUMBERS)
def test_ranges(name):
    valid, invalid = NUMBERS[name]
    for value in valid:
        assert getattr(config(**{name: value}), name) == value
    for value in (*invalid, True, False, math.nan, "1"):
        with pytest.raises(ValueError, match=f"{name} must be .*, not {value!r}"):
            config(**{name: value})


def test_one_error_names_every_bad_field():
    with pytest.raises(ValueError, match="Invalid GRPO controls") as refusal:
        config(
            advantage_clip=True, tis_threshold=math.nan, dynamic_sampling="no", ref_model_ema_alpha=1, beta=0
        )
    named = {line.split()[1] for line in str(refusal.value).splitlines()[1:]}
    assert named == {"advantage_clip", "tis_threshold", "dynamic_sampling", "ref_model_ema_alpha"}


CONFLICTS = [
    ("decoupled_rewards", True, "multi_objective_aggregation", "normalize_then_sum"),
    ("decoupled_rewards", True, "scale_rewards", False),
    ("ref_model_ema_alpha", 0.5, "sync_ref_model", True),
    ("ref_model_ema_alpha", 0.5, "ref_model_mixup_alpha", 0.9),
    ("tis_threshold", 2.0, "vllm_importance_sampling_correction", False),
    ("tis_threshold", 2.0, "vllm_importance_sampling_mode", "token_mask"),
    ("tis_threshold", 2.0, "vllm_importance_sampling_cap", 9.0),
    ("tis_threshold", 2.0, "vllm_importance_sampling_clip_min", 0.5),
    ("grpo_fp16", True, "bf16", True),
    ("grpo_fp16", True, "model_init_kwargs", {"dtype": "bfloat16"}),
]


@pytest.mark.parametrize(
    ("control", "value", "name", "setting"), [c for c in CONFLICTS if c[2] in TRL_FIELDS]
)
def test_a_conflicting_trl_field_is_an_error(control, value, name, setting):
    with pytest.raises(ValueError, match=f"{control} conflicts with {name}"):
        config(**{control: value, name: setting})


@pytest.mark.parametrize("kind", ["DPOConfig", "KTOConfig"])
def test_other_trainers_refuse_a_control(kind):
    with pytest.raises(TypeError, match="advantage_clip"):
        config(kind, advantage_clip=1.0)


@pytest.mark.parametrize("kind", ["dpo", "kto"])
def test_other_trainers_refuse_assigned_controls(kind):
    case, args = Case(kind, layers=1), config(f"{kind.upper()}Config")
    args.advantage_clip, args.dynamic_sampling = 1.0, True
    parts = {"model": load_model(case), "train_dataset": make_dataset(case), "processing_class": TOKENIZER}
    with pytest.raises(ValueError, match=r"advantage_clip is for GRPO.*\n.*dynamic_sampling is for GRPO"):
        getattr(regraft, f"{kind.upper()}Trainer")(args=args, **parts)


def test_yaml_and_the_command_line(tmp_path):
    file = tmp_path / "run.yaml"
    file.write_text(
        "output_dir: out\nuse_cpu: true\nbf16: false\nadvantage_clip: 1e-1\ndynamic_sampling: true\n"
    )
    words = ["--config", str(file), "--replay_buffer_size", "64", "--skip_zero_advantage"]
    (args,) = trl.TrlParser(regraft.GRPOConfig).parse_args_and_config(words)
    assert (args.advantage_clip, args.replay_buffer_size) == (0.1, 64)
    assert (args.dynamic_sampling, args.skip_zero_advantage, args.grpo_fp16) == (True, True, False)
    file.write_text(file.read_text() + "tis_threshold: true\n")
    with pytest.raises(ValueError, match="tis_threshold must be"):
        trl.TrlParser(regraft.GRPOConfig).parse_args_and_config(words)


def test_every_control_can_be_set_on_the_command_line():
    wanted = {name: values[0][1] for name, values in NUMBERS.items()}
    words = [word for name, value in wanted.items() for word in (f"--{name}", str(value))]
    switches = {name: True for name in options.DEFAULTS if name not in NUMBERS}
    words += [*(f"--{name}" for name in switches), "--output_dir", "out", "--use_cpu", "--beta", "0.1"]
    (args,) = trl.TrlParser(regraft.GRPOConfig).parse_args_and_config(words)
    assert options.chosen(args) == wanted | switches
    assert (args.fp16, args.bf16) == (True, False)


def test_copies_keep_the_controls():
    args = config(advantage_clip=2.0)
    assert pickle.loads(pickle.dumps(args)).advantage_clip == args.to_dict()["advantage_clip"] == 2.0
    assert {field.name for field in dataclasses.fields(args)} > TRL_FIELDS


@pytest.mark.parametrize(
    ("disabled", "control"), [("all", "skip_zero_advantage"), ("controls-prefetch", "async_grpo_prefetch")]
)
def test_a_control_without_its_patch_is_an_error(monkeypatch, disabled, control):
    monkeypatch.setenv("REGRAFT_DISABLE", disabled)
    assert not getattr(config(), control)
    with pytest.raises(ValueError, match=f"{control} needs the patch controls.*disabled"):
        config(**{control: True})


def test_unpatching_after_the_config_was_made_is_an_error(tmp_path):
    trainer = prepare(scripted([VARIED, OTHER], advantage_clip=1.0), tmp_path)[0].trainer
    regraft.unpatch()
    with pytest.raises(ValueError, match="advantage_clip needs the patch controls"):
        trl.GRPOTrainer(
            trainer.model.unload(),
            trainer.reward_funcs,
            trainer.args,
            trainer.train_dataset,
            processing_class=trainer.processing_class,
        )


def test_a_subclass_that_bypasses_a_control_is_an_error(tmp_path):
    run, _ = prepare(scripted([VARIED, OTHER], skip_zero_advantage=True), tmp_path)

    class OwnLoss(type(run.trainer)):
        def _compute_loss(self, model, inputs):
            return model(input_ids=inputs["prompt_ids"]).logits.mean()

    run.trainer.__class__ = OwnLoss
    with pytest.raises(RuntimeError, match="OwnLoss does not run TRL's _compute_loss"):
        measure(run)


@pytest.mark.parametrize("control", [{"dynamic_sampling": True}, {"async_grpo_prefetch": True}], ids=str)
def test_controls_that_choose_rows_refuse_tensor_parallelism(tmp_path, monkeypatch, control):
    run, _ = prepare(scripted([VARIED, OTHER], **control), tmp_path)
    monkeypatch.setattr(Accelerator, "parallelism_config", SimpleNamespace(tp_size=2), raising=False)
    with pytest.raises(ValueError, match=f"{next(iter(control))} gives each rank other rows"):
        support.check(run.trainer)


def test_with_everything_off_the_run_and_its_logs_are_stock():
    stock, patched = train_both(Case("grpo", evaluate=True, options={"beta": 0.1}))
    assert patched.report["controls"].state == "applied"
    assert differences(stock, patched) == []
    assert not any("controls" in name for entry in patched.logs for name in entry)


@pytest.mark.slow
def test_controls_that_find_nothing_to_do_leave_the_run_stock(tmp_path):
    case = scripted([VARIED, OTHER] * 2, steps=2, beta=0.1)
    idle = case.with_options(
        dynamic_sampling=True, defer_rerolling=True, replay_buffer_size=4, advantage_clip=9
    )
    (stock, _), (patched, _) = observe(case, tmp_path, patched=False), observe(idle, tmp_path)
    assert patched.completions == stock.completions
    assert (patched.update - stock.update).norm() < 1e-3 * stock.update.norm()
