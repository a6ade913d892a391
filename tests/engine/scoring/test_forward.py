"""A pass with another head than the one for log-probs."""

import numpy as np
import pytest
import torch

import tiny
from regraft.engine.model.wrappers import unwrap
from regraft.engine.probe import planner
from regraft.engine.scoring import forward, scorer
from tiny import CPU, assert_near

TEACHER = torch.linspace(-2, 2, tiny.VOCABULARY).log_softmax(0)


def divergences(logits):
    """Both directions of the KL divergence, and the total variation: [tokens, 3]."""
    log_probs = logits.log_softmax(-1)
    ratio = log_probs - TEACHER
    terms = log_probs.exp() * ratio, TEACHER.exp() * -ratio, (log_probs.exp() - TEACHER.exp()).abs() / 2
    return torch.stack([term.sum(-1) for term in terms], dim=1)


def distilling(hidden, layer, project):
    logits = project(hidden)
    assert logits.shape == (len(hidden), layer.out_features)
    return forward.HeadOutput(divergences(logits), {"top": logits.argmax(-1)})


@pytest.mark.parametrize("is_packed", [True, False], ids=["packed", "padded"])
@pytest.mark.parametrize("lora", [None, {"target_modules": ["q_proj", "lm_head"]}], ids=["full", "lora"])
def test_a_head_over_whole_distributions_gets_the_models_values_and_gradients(lora, is_packed):
    model, batch = tiny.model(lora=lora).train(), tiny.two_groups()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    plan, predicts = planner.plan_for(model, CPU), torch.from_numpy(batch.host.predicts)
    padded = {"input_ids": batch.input_ids, "attention_mask": batch.attention_mask, "use_cache": False}
    if is_packed:
        layout = scorer.layout_of(plan, batch, np.ones(4, bool))
        places = torch.from_numpy(np.stack([0 * layout.outputs, layout.outputs]))
        with forward.packed_inputs(unwrap(model), plan, layout, CPU) as inputs:
            found = forward.run(model, plan, inputs, places, distilling).head
    else:
        found = forward.run(model, plan, padded, predicts.nonzero().T, distilling).head
    logits = model(**padded).logits[predicts]
    assert torch.equal(found.values["top"], logits.argmax(-1))
    assert_near(found.differentiable, divergences(logits))
    assert_near(tiny.gradient(model, found.differentiable), tiny.gradient(model, divergences(logits)))


def test_a_head_that_raises_leaves_the_model_as_it_was():
    model, batch = tiny.model(), tiny.two_groups()
    plan, wanted = planner.plan_for(model, CPU), tiny.own_log_probs(model, batch)
    places = torch.zeros(2, 1, dtype=torch.long)
    with pytest.raises(ZeroDivisionError):
        forward.run(model, plan, {"input_ids": batch.input_ids}, places, lambda *_: 1 / 0)
    assert torch.equal(tiny.own_log_probs(model, batch), wanted)
