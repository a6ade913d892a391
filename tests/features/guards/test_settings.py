"""Warnings before the first step, and controls in places where nothing would act on them."""

import dataclasses
import inspect

import pytest
import trl

import regraft
from regraft.trials import Case, build, differences, measure, train, train_both


def warnings(run):
    return run.report["guards-settings"].notes


@pytest.mark.sampled(most=1)
@pytest.mark.parametrize(
    ("dropping", "setting", "remedy"),
    [
        ({"lora_options": {"lora_dropout": 0.3}}, "lora_dropout=0", {"options": {"disable_dropout": True}}),
        ({"traits": {"attention_dropout": 0.3}}, "the dropout rates in the model's config", {"traits": {}}),
    ],
)
def test_sampling_under_dropout_is_said_once_with_the_setting(dropping, setting, remedy, caplog):
    case = Case("grpo", accumulation=1, **dropping)
    train(case, patched=True)
    assert caplog.text.count("samples other completions than stock's") == 1
    assert f"For the same run, set {setting}" in caplog.text
    stock, patched = train_both(case.but(steps=1, **remedy))
    assert differences(stock, patched) == [] and warnings(patched) == ()


@pytest.mark.parametrize(
    ("limit", "text"), [(6, "cuts off every completion"), (15, "of the pairs"), (99, None)]
)
def test_completions_that_max_length_cuts_off(limit, text, tmp_path):
    options = {"max_length": limit, "truncation_mode": "keep_start"}
    run = build(Case("dpo", steps=1, options=options | {"max_length": 99}), tmp_path, patched=True)
    run.trainer.args.max_length = limit  # newer releases drop such rows itself, as it prepares the data
    found = warnings(measure(run))
    assert [text in note for note in found] == [True] * bool(text)


def parse(kinds, tmp_path, text="", flags=""):
    regraft.patch()
    (tmp_path / "run.yaml").write_text(f"use_cpu: true\nbf16: false\noutput_dir: out\n{text}")
    words = ["--config", str(tmp_path / "run.yaml"), *flags.split()]
    return trl.TrlParser(kinds).parse_args_and_config(words, return_remaining_strings=True)


def test_controls_are_read_from_the_file_and_flags_win(tmp_path):
    text = "dynamic_sampling: true\nadvantage_clip: 1e-1\nreplay_buffer_size: 4\n"
    args, rest = parse(trl.GRPOConfig, tmp_path, text, "--replay_buffer_size 9")
    assert (args.dynamic_sampling, args.advantage_clip, args.replay_buffer_size, rest) == (True, 0.1, 9, [])


@dataclasses.dataclass
class Mine(trl.GRPOConfig):
    extra: int = 0


@pytest.mark.parametrize(
    ("kind", "text", "flags", "message"),
    [
        (trl.GRPOConfig, "advantage_clip: -1", "", "advantage_clip must be a finite number above 0"),
        (trl.GRPOConfig, "", "--advantage_clip -1", "advantage_clip must be a finite number above 0"),
        (trl.DPOConfig, "dynamic_sampling: true", "", "is for GRPO, and DPOTrainer would ignore it: remove"),
        (trl.DPOConfig, "", "--advantage-clip=2", "advantage_clip is for GRPO"),
        (Mine, "dynamic_sampling: true", "", "not of .*Mine: use that class, or derive from it"),
    ],
)
def test_a_bad_or_misplaced_control_is_refused(kind, text, flags, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        parse(kind, tmp_path, text, flags)


def test_a_scripts_own_field_keeps_its_meaning_and_a_misspelling_is_named(tmp_path, caplog):
    own = dataclasses.make_dataclass("Own", [("advantage_clip", str, "")])
    mine, args, _ = parse((own, trl.GRPOConfig), tmp_path, "advantage_clip: soft")
    assert mine.advantage_clip == "soft" and type(args) is trl.GRPOConfig
    parse(trl.GRPOConfig, tmp_path, "dynamic_samplng: true")
    assert "Did you mean the control dynamic_sampling?" in caplog.text


def test_a_control_as_a_keyword_names_the_way_out():
    stock, signature = trl.DPOConfig.__init__, inspect.signature(trl.DPOConfig)
    regraft.patch()
    with pytest.raises(TypeError, match="dynamic_sampling is for GRPO, and DPOTrainer would ignore it"):
        regraft.DPOConfig(dynamic_sampling=True)
    with pytest.raises(TypeError, match=r"advantage_clip is a field of regraft\.GRPOConfig"):
        trl.GRPOConfig(advantage_clip=1)
    assert inspect.signature(trl.DPOConfig) == signature
    regraft.unpatch()
    assert trl.DPOConfig.__init__ is stock
