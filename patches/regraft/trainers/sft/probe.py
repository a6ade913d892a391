"""What a model does with `labels`, and with documents that share a row. Each is tried once."""

import functools
import math
from collections.abc import Callable, Hashable
from typing import NamedTuple, TypeVar, cast

import torch
from torch import nn

from regraft.core import state
from regraft.engine.attention import dispatch
from regraft.engine.errors import Unsupported
from regraft.engine.model.wrappers import unwrap, without_ddp
from regraft.engine.probe import readings
from regraft.engine.scoring.forward import plain_options
from regraft.engine.scoring.plan import Plan

Finding = TypeVar("Finding")

_ITEMS = 5  # not the number of labels in the tiny batch
_SAME_LOGITS = 2e-5  # so low that a z-loss shows
_DOCUMENTS = "0123456abcdef", "789xyzkabcdef"  # two rows of two; the second one begins at `a`
_SECOND = _DOCUMENTS[0].index("a")


class _Findings(dict[Hashable, object]):
    """One model's. An `Unsupported` stands for a trial that it failed."""


class OwnLoss(NamedTuple):
    """How a model is asked for its own loss."""

    has_items: bool  # it is given `num_items_in_batch`
    balance: float | None  # the weight of its balancing loss, if it has one
    is_chunked: bool  # a trainer may give one model several losses


def divides_by_items(model: nn.Module, plan: Plan, device: torch.device, loss: OwnLoss) -> bool:
    """Whether its summed cross-entropy is divided by `num_items_in_batch`, rather than by its own labels.

    Raises Unsupported if its loss is anything else.
    """
    return _once(
        model, device, loss, functools.partial(_loss_trial, plan, device, loss.has_items, loss.balance)
    )


def verify_documents(model: nn.Module, plan: Plan, device: torch.device, lone_row: bool) -> None:
    """Raises Unsupported unless position ids, with no mask, keep the documents in a row apart."""
    trial = functools.partial(_documents_trial, plan, device, 1 if lone_row else 2)
    _once(model, device, (_documents_trial, lone_row, dispatch.backends_key(unwrap(model))), trial)


def _once(
    model: nn.Module, device: torch.device, key: Hashable, trial: Callable[[nn.Module], Finding]
) -> Finding:
    findings, model = state.part(unwrap(model), _Findings), without_ddp(model)
    if key not in findings:
        try:
            with readings.undisturbed(model, device), torch.no_grad():
                findings[key] = trial(model)
        except Exception as failure:  # an unknown model can fail in any way; stock code then serves
            findings[key] = Unsupported(readings.describe(failure))
    if isinstance(findings[key], Unsupported):
        raise Unsupported(str(findings[key]))
    return cast(Finding, findings[key])


def _loss_trial(
    plan: Plan, device: torch.device, items: bool, balance: float | None, model: nn.Module
) -> bool:
    language_model = unwrap(model)
    batch = readings.tiny_batch(language_model, device)
    inputs = {"input_ids": batch.input_ids, "attention_mask": batch.attention_mask}
    inputs |= plain_options(language_model, balance is not None)
    counted = {"num_items_in_batch": torch.tensor(_ITEMS, device=device)} if items else {}
    output = model(**inputs, **counted, labels=batch.input_ids.masked_fill(~batch.scored, -100))
    logits, tolerance = output.logits, _SAME_LOGITS
    if logits is None:  # its loss never builds them, and rounds in its own way
        logits, tolerance = model(**inputs).logits, plan.tolerance / 5
    picked = logits[:, :-1][batch.scored[:, 1:].to(logits.device)].float()
    total = float(
        nn.functional.cross_entropy(picked, batch.input_ids[batch.scored].to(logits.device), reduction="sum")
    )
    balancing = 0.0 if balance is None else balance * float(output.aux_loss)
    for by_items in (False, True) if items else (False,):
        expected = total / (_ITEMS if by_items else len(picked)) + balancing
        if math.isclose(float(output.loss), expected, rel_tol=tolerance):
            return by_items
    raise Unsupported("its loss is not the plain cross-entropy of its logits")


def _documents_trial(plan: Plan, device: torch.device, rows: int, model: nn.Module) -> None:
    language_model = unwrap(model)
    options = plain_options(language_model)
    positions = torch.cat([torch.arange(_SECOND), torch.arange(len(_DOCUMENTS[0]) - _SECOND)]).to(device)

    def second(row: str) -> torch.Tensor:
        ids = readings.tiny_batch(language_model, device, (row,) * rows).input_ids
        output = model(input_ids=ids, position_ids=positions[-len(row) :].repeat(rows, 1), **options)
        return output.logits[-1, _SECOND - len(positions) :].clone()

    after_one, after_other, alone = map(second, (*_DOCUMENTS, _DOCUMENTS[0][_SECOND:]))
    # With the same shapes, only experts round in another way when other tokens change.
    least_leak = plan.tolerance / (1 if plan.info.has_experts else 50)
    if readings.relative_error(after_one, after_other) >= least_leak:
        raise Unsupported(
            "the documents in a packed row see each other in this model, as they then must here"
        )
    if readings.relative_error(after_one, alone) >= plan.tolerance:
        raise Unsupported("a document's place in its packed row changes its logits in this model")
