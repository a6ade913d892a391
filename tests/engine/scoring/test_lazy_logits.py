from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from torch.nn import functional

import regraft
import tiny
from engine.heads import EXTRAS
from regraft.engine.kernels.logprobs import Request
from regraft.trainers import TRAINERS
from regraft.trainers.shared import hooks as readers
from regraft.trainers.shared.calls import Call

ALL_HOLD = SimpleNamespace(
    spec=TRAINERS["dpo"], hold=lambda _: True, run=SimpleNamespace(global_step=0), trainer=Mock()
)


@pytest.fixture
def case():
    model, batch = tiny.model(lora={}), tiny.two_groups()
    inputs = {"input_ids": batch.input_ids, "attention_mask": batch.attention_mask}
    with torch.no_grad(), model.disable_adapter():
        lazy = Call(ALL_HOLD, model, inputs, Request(0.5, EXTRAS), scored=batch.scored).run().logits
        real = model(**inputs).logits
    return lazy, real, batch


@regraft.harmless  # it stands for TRL's own reader
def gathered(logits, labels):
    return logits.log_softmax(-1).gather(-1, labels[..., None])[..., 0]


KNOWN = {
    "labels": lambda x, mask, labels: readers.labelled_log_probs(gathered, x, labels * mask)[mask],
    "mean": lambda x, mask, labels: x[:2][mask[:2]].mean(),
    "mean by token": lambda x, mask, labels: x.detach().chunk(2, dim=0)[1][mask[2:]].mean(-1),
    "argmax": lambda x, mask, labels: x.contiguous().argmax(dim=-1)[mask],
    "selected sum": lambda x, mask, labels: x.index_select(0, torch.tensor([2]))[mask[2:3]].nansum(),
    "logsumexp": lambda x, mask, labels: torch.logsumexp(x, dim=-1)[mask],
    "doubled": lambda x, mask, labels: torch.logsumexp(2.0 * x, dim=-1)[mask],
    "weighting": lambda x, mask, labels: torch.logsumexp(2 * functional.log_softmax(x, dim=-1), dim=-1)[mask],
    "cross entropy": lambda x, mask, labels: functional.cross_entropy(x[mask], labels[mask]),
    "flat cross entropy": lambda x, mask, labels: functional.cross_entropy(
        torch.flatten(x, end_dim=1), (labels * mask).flatten(), ignore_index=0
    ),
}
UNKNOWN = {
    "a token's column": lambda x, mask, labels: x[..., 5][mask],
    "a mean over prompts too": lambda x, mask, labels: x.mean(),
    "labels on prompts too": lambda x, mask, labels: readers.labelled_log_probs(gathered, x, labels),
    "a method": lambda x, mask, labels: x.std(-1)[mask],
    "a function": lambda x, mask, labels: torch.cat([x, x])[:4][mask],
    "an operator": lambda x, mask, labels: (x - 1)[mask],
    "another temperature": lambda x, mask, labels: (x / 3).mean(-1)[mask],
    "other labels": lambda x, mask, labels: functional.cross_entropy(x[mask], labels[mask] // 2),
    "smoothing": lambda x, mask, labels: functional.cross_entropy(x[mask], labels[mask], label_smoothing=0.1),
}


@pytest.mark.parametrize("name", [*KNOWN, *UNKNOWN])
def test_answers_are_those_of_the_real_logits_which_only_unknown_questions_compute(case, name):
    lazy, real, batch = case
    ask, rest = (KNOWN | UNKNOWN)[name], (batch.scored[:, 1:], batch.input_ids[:, 1:])
    assert lazy.shape == real.shape
    with torch.no_grad():
        found, wanted = (ask(logits[..., :-1, :] / 0.5, *rest) for logits in (lazy, real))
    torch.testing.assert_close(found, wanted, atol=1e-3, rtol=1e-4)
    assert regraft.report()["dpo"].counts.get("full logits", 0) == (name in UNKNOWN)


def test_a_mean_that_is_trained_on_gets_its_gradient_from_the_real_logits():
    model, batch = tiny.model(lora={}), tiny.two_groups()
    inputs = {"input_ids": batch.input_ids, "attention_mask": batch.attention_mask}
    lazy = Call(ALL_HOLD, model, inputs, Request(1.0, EXTRAS), scored=batch.scored).run().logits
    mask, gradients = batch.scored[:, 1:], []
    for logits in (lazy, model(**inputs).logits):
        first, second = (logits[rows, :-1][mask[rows]].mean() for rows in (slice(2), slice(2, None)))
        assert regraft.report()["dpo"].counts.get("full logits", 0) == len(gradients)
        (first - 2 * second).backward()
        gradients.append([weight.grad for weight in model.parameters() if weight.requires_grad])
        model.zero_grad()
    torch.testing.assert_close(*gradients)


def test_computing_the_real_logits_is_an_error_when_strict(case, monkeypatch):
    monkeypatch.setenv("REGRAFT_STRICT", "1")
    with pytest.raises(regraft.RegraftError, match="full logits are computed after all, for topk"):
        case[0].topk(3)
