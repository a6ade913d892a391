"""grpo_fp16."""

import pytest
import torch

from features.controls.oracle import OTHER, VARIED, error, expected_update, prepare, scripted
from regraft.trials import measure


@pytest.mark.parametrize("lora", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_every_layer_computes_in_float16_and_the_update_is_unscaled(tmp_path, lora):
    case = scripted([VARIED, OTHER], grpo_fp16=True, beta=0.1).but(lora=lora)
    run, record = prepare(case, tmp_path)
    trainer, types = run.trainer, set()
    for model in filter(None, (trainer.model, trainer.ref_model)):
        for name, module in model.named_modules():
            if isinstance(module, torch.nn.Linear) and "layers" in name:  # adapters too, also in sampling
                module.register_forward_hook(lambda _, __, output: types.add(output.dtype))
    trainer.accelerator.scaler.load_state_dict(trainer.accelerator.scaler.state_dict() | {"scale": 256.0})
    measure(run)
    assert types == {torch.float16}
    assert {w.dtype for w in trainer.model.parameters() if not w.requires_grad} <= {torch.float16}
    assert 1e-4 < error(record.update(0), expected_update(case, record.weights[0], record.calls[0])) < 3e-2


def test_a_step_whose_gradients_overflow_is_skipped(tmp_path):
    run, _ = prepare(scripted([VARIED, OTHER], grpo_fp16=True).but(dtype="bfloat16"), tmp_path)
    scaler = run.trainer.accelerator.scaler
    scaler.load_state_dict(scaler.state_dict() | {"scale": 2.0**40})
    assert not measure(run).update.any()
    assert scaler.get_scale() == 2.0**39


@pytest.mark.slow
def test_with_clipping_and_prefetch(tmp_path):
    case = scripted(
        [VARIED, OTHER] * 3, steps=6, grpo_fp16=True, async_grpo_prefetch=True, max_grad_norm=0.01
    )
    run, record = prepare(case, tmp_path)
    measure(run)
    assert record.update(5).norm().item() == pytest.approx(0.02 * 0.01, rel=1e-2)
