"""Fast paths that leave the run as it is, so that only a look at what was called would miss them."""

import sys

import pytest
import torch

import regraft
from regraft.engine.probe import live
from regraft.trials import Case, build, measure

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU takes other branches")


def test_decoding_on_a_cpu_multiplies_by_no_adapter(tmp_path, monkeypatch):
    monkeypatch.setenv("REGRAFT_AS_GPU", "0")
    case = Case("grpo", lora_options={"r": 7}, prompt=(9, 9), batch=4, generations=4)
    run = measure(build(case.but(steps=1, accumulation=1), tmp_path, patched=True))
    model = run.trainer.model
    generate, events = model.generate, []

    def watched(*args, **kwargs):
        with torch.profiler.profile(record_shapes=True) as profile:
            result = generate(*args, **kwargs)
        events.extend(profile.events())
        return result

    model.generate = regraft.harmless(watched)
    run.trainer.train()
    products = [event for event in events if event.name in ("aten::mm", "aten::addmm", "aten::addmm_")]
    assert products and not any(7 in shape for event in products for shape in event.input_shapes)


@pytest.mark.usefixtures("as_gpu")
def test_the_models_own_rotation_does_not_run_once_it_is_fused(tmp_path, monkeypatch):
    run = measure(build(Case("dpo", steps=1, accumulation=1), tmp_path, patched=True))
    home, calls = sys.modules[type(run.trainer.model.get_base_model()).__module__], []
    monkeypatch.setattr(home, "rotate_half", lambda x, own=home.rotate_half: calls.append(1) or own(x))
    monkeypatch.setattr(live, "check", lambda model, plan, *_: plan)  # which runs the model's own code
    run.trainer.train()
    assert not calls
    run.trainer.model(input_ids=torch.tensor([[9, 10]]))
    assert calls
