import json
import shutil
from functools import partial

import numpy
import pytest
import torch
import transformers
from peft import PeftModel
from safetensors.torch import save_file

import regraft
from parity.checks import TRAINERS
from regraft.core import files
from regraft.features.guards import checkpoints, identity
from regraft.trials import Case, build, measure
from regraft.trials.models import model_folder

SAVING = {"save_strategy": "steps", "save_steps": 1}
REFUSAL = "another base model.*Load the base model that the checkpoint was trained on"


def tiny(trainer="dpo", **changes):
    return Case(trainer, steps=1, layers=1, accumulation=1, options=SAVING, **changes)


def checkpoint_of(case, folder):
    measure(build(case, folder, patched=True))
    return folder / "checkpoint-1"


def resume(case, checkpoint, **arguments):
    run = build(case.but(steps=2, arguments=arguments), checkpoint.parent, patched=True)
    return measure(run, resume_from_checkpoint=str(checkpoint))


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.sampled(most=2)
@pytest.mark.parametrize(("trainer", "lora"), [("grpo", True), ("grpo", False), ("dpo", True), ("kto", True)])
def test_other_weights_of_the_same_shape_are_refused_before_anything_is_loaded(tmp_path, trainer, lora):
    case = tiny(trainer, lora=lora)
    checkpoint_of(case, tmp_path)
    other = build(case.but(seed=5), tmp_path, patched=True).trainer
    before = [weight.clone() for weight in other.model.parameters()]
    with pytest.raises(ValueError, match=f"Cannot resume from .*checkpoint-1.*{REFUSAL}"):
        other.train(resume_from_checkpoint=True)
    assert all(map(torch.equal, before, other.model.parameters()))


@pytest.mark.sampled(most=1)
@pytest.mark.parametrize("lora", [True, False])
def test_a_moved_and_rounded_copy_is_the_same_model(tmp_path, lora):
    case = tiny(lora=lora)
    checkpoint = checkpoint_of(case, tmp_path / "run")
    moved = load(shutil.copytree(model_folder(case), tmp_path / "moved")).bfloat16().float()
    assert resume(case, checkpoint, model=moved).trainer.state.global_step == 2


def test_another_model_at_the_same_path_is_refused(tmp_path):
    case = tiny()
    place = shutil.copytree(model_folder(case), tmp_path / "model")
    checkpoint = checkpoint_of(case.but(arguments={"model": load(place)}), tmp_path / "run")
    shutil.rmtree(place)
    shutil.copytree(model_folder(case.but(seed=5)), place)
    with pytest.raises(ValueError, match=REFUSAL):
        resume(case, checkpoint, model=load(place))


def from_config(folder):
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))


def with_a_new_head(folder):
    return transformers.AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1)


def launched(start, folder, seed):
    """Each launch of a script has other random numbers, until its trainer seeds them."""
    torch.manual_seed(seed)
    return start(folder)


@pytest.mark.sampled(most=1)
@pytest.mark.skipif("reward" not in TRAINERS, reason="SFT and Reward are stock on this release")
@pytest.mark.parametrize(
    ("trainer", "start", "lora"),
    [("sft", from_config, False), ("reward", with_a_new_head, False), ("reward", with_a_new_head, True)],
)
def test_weights_that_start_at_random_and_that_the_checkpoint_replaces_do_not_count(
    tmp_path, trainer, start, lora
):
    case, base = tiny(trainer, lora=lora), model_folder(tiny())
    checkpoint = checkpoint_of(case.but(arguments={"model": launched(start, base, 1)}), tmp_path)
    run = resume(case, checkpoint, model=launched(start, base, 2))
    assert run.trainer.state.global_step == 2 and run.report["guards-checkpoints"].notes == ()
    if not lora:
        assert checkpoints.read_marker(tmp_path / "checkpoint-2") == checkpoints.read_marker(checkpoint)
    if start is with_a_new_head:
        with pytest.raises(ValueError, match=REFUSAL):
            resume(case, checkpoint, model=launched(start, model_folder(tiny(seed=5)), 2))


def test_an_adapter_does_not_fit_another_random_start(tmp_path):
    case, base = tiny(), model_folder(tiny())
    checkpoint = checkpoint_of(case.but(arguments={"model": launched(from_config, base, 1)}), tmp_path)
    with pytest.raises(ValueError, match="Both are named"):
        resume(case, checkpoint, model=launched(from_config, base, 2))


def test_weights_are_found_in_files_of_either_format_under_any_name(tmp_path):
    model = load(model_folder(tiny()))
    whole = identity.of_model(model)
    renamed = {f"old.{name}": weight for name, weight in model.state_dict().items() if "lm_head" not in name}
    for file, save in (("pytorch_model.bin", torch.save), ("model.safetensors", save_file)):
        save(renamed | {"scalar": torch.tensor(1.0)}, tmp_path / file)
        found = whole.found_in(checkpoints._stored_weights(tmp_path))
        assert whole.weights.keys() - found.weights.keys() == {"lm_head.weight"}


def test_per_layer_sizes_equal_their_marker(tmp_path):
    base = identity.identify("", {"intermediate_size": (8, 16), "hidden_size": numpy.int64(4)})
    checkpoints.write_marker(tmp_path, [base])
    assert checkpoints.read_marker(tmp_path) == [base]


def test_a_whole_checkpoint_can_be_both_the_model_and_the_place_to_resume(tmp_path):
    case = tiny(lora=False)
    checkpoint = checkpoint_of(case, tmp_path)
    assert resume(case, checkpoint, model=load(checkpoint)).trainer.state.global_step == 2


@pytest.mark.slow
def test_an_adapter_does_not_fit_a_model_that_was_trained_on_from_its_base(tmp_path):
    adapter, whole = checkpoint_of(tiny(), tmp_path / "a"), checkpoint_of(tiny(lora=False), tmp_path / "b")
    with pytest.raises(ValueError, match=REFUSAL):
        resume(tiny(), adapter, model=load(whole))


@pytest.mark.slow
def test_a_model_that_is_still_in_memory_resumes_its_own_run(tmp_path):
    case = tiny(lora=False)
    model = measure(build(case, tmp_path, patched=True)).trainer.model
    assert resume(case, tmp_path / "checkpoint-1", model=model).trainer.state.global_step == 2


@pytest.mark.slow
def test_two_fine_tunes_of_one_model_are_different_bases(tmp_path):
    case = tiny(lora=False)
    one, other = (
        checkpoint_of(case.with_options(learning_rate=rate), tmp_path / str(rate)) for rate in (1, 2)
    )
    checkpoint = checkpoint_of(case.but(arguments={"model": load(one)}), tmp_path / "run")
    with pytest.raises(ValueError, match=REFUSAL):
        resume(case, checkpoint, model=load(other))


def test_an_adapter_that_transformers_loads_is_judged_too(tmp_path):
    case = tiny("grpo")
    checkpoint = checkpoint_of(case, tmp_path)
    model = load(model_folder(case.but(seed=5)))
    model.load_adapter(str(checkpoint), is_trainable=True)
    with pytest.raises(ValueError, match=f"Cannot start from .*{REFUSAL}"):
        build(case.but(arguments={"model": model, "peft_config": None}), tmp_path, patched=True)


@pytest.mark.sampled(most=1)
@pytest.mark.parametrize("has_marker", [True, False])
def test_a_warm_start_needs_the_adapters_own_base(tmp_path, has_marker):
    case, saved = tiny(), tmp_path / "final"
    measure(build(case, tmp_path, patched=True)).trainer.save_model(str(saved))
    if not has_marker:
        (saved / checkpoints.MARKER).unlink()

    def start_on(base):
        model = PeftModel.from_pretrained(load(base), saved, is_trainable=True)
        return build(case.but(arguments={"model": model, "peft_config": None}), tmp_path, patched=True)

    assert measure(start_on(shutil.copytree(model_folder(case), tmp_path / "moved"))).update.any()
    with pytest.raises(ValueError, match=f"Cannot start from .*final.*{REFUSAL}"):
        start_on(model_folder(case.but(seed=5)))


@pytest.mark.slow
def test_trained_biases_belong_to_the_adapter(tmp_path):
    case = tiny("grpo", lora_options={"bias": "all"})
    model = PeftModel.from_pretrained(
        load(model_folder(case)), checkpoint_of(case, tmp_path), is_trainable=True
    )
    assert measure(
        build(case.but(arguments={"model": model, "peft_config": None}), tmp_path, patched=True)
    ).update.any()


def test_an_unmarked_adapter_is_judged_by_a_base_in_the_hub_cache(tmp_path, monkeypatch):
    case, repository = tiny(), tmp_path / "hub" / "models--some--base"
    shutil.copytree(model_folder(case), repository / "snapshots" / ("0" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("0" * 40)
    monkeypatch.setattr(
        checkpoints, "cached_file", partial(checkpoints.cached_file, cache_dir=tmp_path / "hub")
    )
    (tmp_path / "adapter_config.json").write_text('{"base_model_name_or_path": "some/base"}')
    same, other = (checkpoints.lineage_of(load(model_folder(case.but(seed=seed)))) for seed in (0, 5))
    checkpoints.check(tmp_path, same, "start from")
    with pytest.raises(ValueError, match="another base model, 'some/base'"):
        checkpoints.check(tmp_path, other, "start from")


@pytest.mark.parametrize("layers", [16, 24, 28, 32, 36, 48, 64, 80])
def test_a_tuned_copy_differs_at_any_depth(layers):
    attention = [f"self_attn.{part}_proj.{kind}" for part in "qkv" for kind in ("weight", "bias")]
    others = [f"mlp.{part}_proj" for part in ("up", "gate", "down")] + ["self_attn.o_proj", "input_layernorm"]
    parts = [*attention, *(f"{name}.weight" for name in [*others, "post_attention_layernorm"])]
    names = [f"model.layers.{layer}.{part}" for layer in range(layers) for part in parts]
    names += ["lm_head.weight", "model.embed_tokens.weight", "model.norm.weight"]
    base = identity.identify("", {}, [(name, torch.ones(4)) for name in names])
    tuned = [(name, torch.ones(4) + name.endswith(("q_proj.weight", "v_proj.weight"))) for name in names]
    assert "proj.weight differ" in base.difference(identity.identify("", {}, tuned))


def test_a_rank_that_has_not_read_the_weights_does_not_judge_by_them(monkeypatch):
    model = load(model_folder(tiny()))
    for name in ("ACCELERATE_USE_FSDP", "FSDP_CPU_RAM_EFFICIENT_LOADING"):
        monkeypatch.setenv(name, "true")
    for rank in "01":
        monkeypatch.setenv("LOCAL_RANK", rank)
        assert bool(identity.of_model(model).weights) == (rank == "0")


ODD_MARKER = {"schema": 1, "bases": [{"name": "", "architecture": {}, "weights": {"lm_head.weight": ["x"]}}]}


@pytest.mark.parametrize(
    "marker", [{"schema": 99, "bases": []}, [], ODD_MARKER], ids=["newer", "list", "text"]
)
def test_a_marker_of_another_form_is_announced_and_not_used(tmp_path, marker):
    (tmp_path / checkpoints.MARKER).write_text(json.dumps(marker))
    assert checkpoints.read_marker(tmp_path) is None
    assert "judged by its own config" in str(regraft.report()["guards-checkpoints"])


@pytest.mark.parametrize("marker", [None, "{cut sho"])
def test_without_a_readable_marker_the_config_decides(tmp_path, marker):
    case = tiny(lora=False)
    checkpoint = checkpoint_of(case, tmp_path)
    path = checkpoint / checkpoints.MARKER
    assert json.loads(path.read_text())["schema"] == 1
    path.write_text(marker) if marker else path.unlink()
    with pytest.raises(ValueError, match="model_type is 'qwen2' there and 'llama' here"):
        resume(case.but(model_type="llama"), checkpoint)
    notes = resume(case, checkpoint).report["guards-checkpoints"].notes
    assert any("cannot be read" in note for note in notes) == bool(marker)


def test_an_unmarked_adapter_whose_base_has_gone_opens_with_a_warning(tmp_path):
    case = tiny()
    place = shutil.copytree(model_folder(case), tmp_path / "model")
    checkpoint = checkpoint_of(case.but(arguments={"model": load(place)}), tmp_path / "run")
    (checkpoint / checkpoints.MARKER).unlink()
    run = resume(case, checkpoint, model=load(place.rename(tmp_path / "moved")))
    assert "taken to be the same model" in str(run.report["guards-checkpoints"])


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "marker"
    path.write_bytes(b"old")
    with pytest.raises(OSError, match="disk full"), files.replacing(path) as file:
        file.write(b"half")
        raise OSError("disk full")
    assert [(found.name, found.read_bytes()) for found in tmp_path.iterdir()] == [("marker", b"old")]
