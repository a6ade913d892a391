"""Nothing of regraft is left in a saved file or, after training, in the model."""

import copy
import io
import pickle
import zipfile

import pytest
import torch
from transformers import TrainerCallback

import regraft
from parity.checks import each_trainer, tier
from regraft.trials import Case, build, measure, train
from regraft.trials.comparing import TOLERANCE
from regraft.trials.models import load_model
from regraft.trials.training import trained_weights

SAVING = {
    "save_strategy": "steps",
    "save_steps": 1,
    "optim": "adamw_torch",
    "learning_rate": 1e-3,
    "adam_epsilon": 1e-4,
}
TOKENS = torch.tensor([[0, 0, 11, 12, 13], [21, 22, 23, 24, 25]])

first_three = each_trainer(nightly=["rloo", "sft", "reward", "distillation"])


class Killed(BaseException):
    pass


class KillDuringSecondStep(TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, **_):
        if state.global_step == 1:
            raise Killed


def killed_and_resumed(case, folder, first, second):
    interrupted = build(case, folder, patched=first)
    start = trained_weights(interrupted.trainer.model)
    interrupted.trainer.add_callback(KillDuringSecondStep())
    with pytest.raises(Killed):
        interrupted.trainer.train()
    resumed = measure(build(case, folder, patched=second), resume_from_checkpoint=True)
    assert len(resumed.step_tokens) == case.steps - 1
    assert tier(resumed) == ("packed" if second else "")
    return trained_weights(resumed.trainer.model) - start


@pytest.mark.sampled(most=1)
@first_three
@pytest.mark.parametrize("lora", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_either_side_resumes_a_killed_run_of_the_other(trainer, lora, tmp_path):
    case = Case(trainer, lora=lora, steps=3, options=SAVING)
    wanted = killed_and_resumed(case, tmp_path / "stock", False, False)
    for sides in [(True, False), (False, True), (True, True)]:
        update = killed_and_resumed(case, tmp_path / str(sides), *sides)
        assert (update - wanted).norm() < TOLERANCE * wanted.norm(), sides


def contents(path):
    if not zipfile.is_zipfile(path):
        return path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        return b"".join(map(archive.read, archive.namelist()))


@pytest.mark.sampled(most=2)
@first_three
@pytest.mark.parametrize("lora", [True, False])
def test_saved_files_do_not_need_or_mention_regraft(trainer, lora, tmp_path):
    case = Case(trainer, lora=lora, steps=1, options=SAVING)
    saved = {}
    for patched in (False, True):
        output = tmp_path / str(patched)
        run = measure(build(case, output, patched=patched))
        run.trainer.save_model(output / "final")
        saved[patched] = {
            path.relative_to(output): contents(path) for path in output.rglob("*") if path.is_file()
        }
    assert tier(run) == "packed"
    for path, stock in saved[False].items():
        ours = saved[True][path].replace(b'"regraft/', b'"')  # the names of logged metrics
        assert ours.count(b"regraft") == stock.count(b"regraft"), path  # a folder's name may
        if path.name in ("config.json", "generation_config.json"):
            assert saved[True][path] == stock


def behaviour(model):
    model.eval()
    inputs = {"input_ids": TOKENS, "attention_mask": (TOKENS > 0).long()}
    with torch.no_grad():
        generated = model.generate(**inputs, do_sample=False, max_new_tokens=5) if model.can_generate() else 0
        return model(**inputs).logits, generated


def assert_behaves_as_a_fresh_model(model, case):
    fresh = load_model(case)
    fresh.load_state_dict(model.state_dict(), assign=True)  # some CPUs round by a weight's alignment
    torch.testing.assert_close(behaviour(model), behaviour(fresh), rtol=0, atol=0)


@pytest.mark.sampled(most=2)
@each_trainer(nightly=["rloo"])
def test_after_training_the_model_is_an_ordinary_one(trainer):
    case = Case(trainer, lora=False, steps=1)
    run = train(case, patched=True)
    assert tier(run) == "packed"
    model = run.trainer.accelerator.unwrap_model(run.trainer.model, keep_fp32_wrapper=False)
    assert_behaves_as_a_fresh_model(model, case)
    assert_behaves_as_a_fresh_model(copy.deepcopy(model), case)
    assert b"regraft." not in pickle.dumps(model.config)
    regraft.unpatch()
    assert_behaves_as_a_fresh_model(model, case)


@pytest.mark.sampled
@first_three
@pytest.mark.parametrize("calls", [0, 3, 1000], ids=["at once", "early", "in the second step"])
def test_after_an_exception_in_a_layer_the_model_is_an_ordinary_one(trainer, calls, tmp_path):
    case = Case(trainer, lora=False)
    run = build(case, tmp_path, patched=True)
    model, remaining = run.trainer.model, iter(range(calls))

    def fail(*_):
        if next(remaining, None) is None or (run.trainer.state.global_step and torch.is_grad_enabled()):
            raise Killed

    with model.model.layers[0].mlp.register_forward_hook(regraft.harmless(fail)), pytest.raises(Killed):
        run.trainer.train()
    assert_behaves_as_a_fresh_model(model, case)
    assert tier(measure(run)) == "packed"


@first_three
def test_configs_pickle(trainer, tmp_path):
    config = build(Case(trainer), tmp_path, patched=True).trainer.args
    stored = io.BytesIO()
    torch.save(config, stored)
    stored.seek(0)
    assert torch.load(stored, weights_only=False).to_dict() == config.to_dict()
