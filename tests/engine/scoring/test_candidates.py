"""Log-probs over the candidates of a truncating sampler, against TRL's own head."""

import dataclasses
import inspect

import pytest
import torch
import trl.trainer.utils

import tiny
from engine.heads import linear_head, module_head
from regraft.core import notices
from regraft.engine.kernels.logprobs import LogitTransform, Request
from regraft.engine.probe import planner
from regraft.engine.scoring import lm_head, scorer
from tiny import CPU, assert_near

TRLS_HEAD = getattr(trl.trainer.utils, "_ChunkedLogProbFunction", None)
if not TRLS_HEAD or "support_ids" not in inspect.signature(TRLS_HEAD.forward).parameters:
    pytest.skip("this release passes no support", allow_module_level=True)


@pytest.mark.parametrize("kernel", [False, True])
@pytest.mark.parametrize("transform", [LogitTransform(0.5), LogitTransform(1.5, cap=3.0)])
@pytest.mark.parametrize("form", ["frozen", "trained", "entropy", "module"])
def test_values_and_gradients_are_trls(form, transform, kernel, monkeypatch):
    monkeypatch.setenv("REGRAFT_AS_GPU", str(int(kernel)))
    monkeypatch.setattr(lm_head, "tile_rows", lambda *_: 8)
    notices.clear()
    torch.manual_seed(0)
    layer = torch.nn.Linear(16, 50).requires_grad_(form in ("trained", "module"))
    hidden, targets = (4 * torch.randn(21, 16)).requires_grad_(), torch.randint(1, 50, (21,))
    ids = torch.randint(-1, 50, (21, 6))
    ids[:, 2] = targets
    ids[0] = -1  # empty
    ids[1, [0, 1, 3, 4, 5]] = -1  # the target alone, as for a tool's tokens
    ids[2] = torch.tensor([0, 0, 0, -1, 50, 99])  # without the target; repeats; beyond the vocabulary
    ids[3, :2] = targets[3]
    request = Request(0.7, frozenset({"entropy"}), entropy_gradient=form in ("entropy", "module"))
    rest = lm_head.with_candidates(targets, ids, 50), transform, request
    if form == "module":
        pair, _ = module_head(hidden, layer, 50, *rest)
    else:
        pair, _ = linear_head(hidden, layer.weight, layer.bias, *rest)
    settings = 0.7, 32, transform.cap, transform.scale, ("entropy",), ids
    theirs = torch.stack(TRLS_HEAD.apply(hidden, layer.weight, layer.bias, targets, *settings)[:2], dim=1)

    torch.testing.assert_close(pair, theirs, atol=1e-5, rtol=1e-5)
    factors = torch.randn(21, 2) * torch.tensor([1, request.entropy_gradient])
    leaves = [x for x in (hidden, *layer.parameters()) if x.requires_grad]
    gradients = (torch.autograd.grad(side, leaves, factors) for side in (pair, theirs))
    for found, wanted in zip(*gradients, strict=True):
        assert_near(found, wanted)
    assert ("the log-prob kernel passed its self-check" in notices.notes["gpu"]) is kernel


@pytest.mark.parametrize("way", ["packed", "rows", "idle rows", "lora on the head"])
def test_each_token_gets_its_own_candidates(way):
    model = tiny.model(lora={"target_modules": ["q_proj", "lm_head"]} if "lora" in way else None)
    batch, live = tiny.two_groups(), torch.tensor([True, way != "idle rows", True, True])
    ids = torch.randint(-1, tiny.VOCABULARY, (*batch.input_ids.shape, 5))
    ids[..., 0] = batch.input_ids
    if way == "rows":
        batch.attention_mask[0, 15] = 0
    batch = dataclasses.replace(batch, support_ids=ids, no_grad_rows=~live)
    scores = scorer.score(model, planner.plan_for(model, CPU), batch, Request())
    assert (scores.tier, scores.no_grad_rows) == ("rows" if way == "rows" else "packed", way == "idle rows")

    logits = model(input_ids=batch.input_ids, attention_mask=batch.attention_mask).logits[:, :-1]
    allowed = (ids[:, 1:, :, None] == torch.arange(tiny.VOCABULARY)).any(2)
    own = logits.masked_fill(~allowed, -torch.inf).log_softmax(-1).gather(2, batch.input_ids[:, 1:, None])
    own = own[..., 0] * batch.scored[:, 1:]
    assert_near(scores["log_probs"], own)
    assert_near(tiny.gradient(model, scores["log_probs"], live), tiny.gradient(model, own, live))
