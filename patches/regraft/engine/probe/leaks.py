"""Find where tokens change each other's results other than by attention."""

import functools
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from regraft.engine.attention import dispatch
from regraft.engine.errors import Unsupported
from regraft.engine.model import info
from regraft.engine.packing.recurrent import RecurrentLayer
from regraft.engine.probe import readings
from regraft.engine.probe.agreement import LEAST_SPREAD
from regraft.engine.scoring.plan import Plan

_FIRST_ROW, _SECOND_ROW = "0123456abcdef", "789xyzkabcdef"
_LENGTH, _CHANGED = len(_FIRST_ROW), _FIRST_ROW.index("a")


@dataclass(frozen=True)
class _Call:
    inputs: list[Tensor]
    output: Tensor


def between_rows(reader: readings.Reader, plan: Plan) -> float:
    """How far the other rows move when the first row's completion changes. Shapes stay the same."""
    batch = reader.batch
    changed = batch.input_ids.clone()
    own_tokens = batch.scored[0].nonzero()[1:, 0]  # the first one decides the row's place in the layout
    changed[0, own_tokens] = batch.input_ids[3, own_tokens]
    others = slice(int(batch.scored[0].sum()), None)
    before, after = (reader.ours(plan, replace(batch, input_ids=ids)) for ids in (batch.input_ids, changed))
    return readings.relative_error(after.log_probs[others], before.log_probs[others], LEAST_SPREAD)


@torch.no_grad()
def from_padding(reader: readings.Reader, rows: int) -> float:
    """How far the model's own logits move when other tokens stand in the left padding of so many rows."""
    batch = readings.tiny_batch(reader.language_model, reader.device, ("....0a",) * rows)
    options = {"attention_mask": batch.attention_mask, **reader.options}
    before, after = (
        reader.model(input_ids=ids, **options).logits[0, -2:].clone()
        for ids in (batch.input_ids, batch.input_ids + 1 - batch.attention_mask)
    )
    return readings.relative_error(after, before)


@torch.no_grad()
def recurrent_layers(reader: readings.Reader, least_change: float) -> tuple[RecurrentLayer, ...]:
    """A row runs twice, the second time with another beginning.

    Whenever a module gets the same later tokens as the first time, its output for them is compared with the
    first one, and then replaced by it. So a difference shows in the module that makes it, and in none after
    that. A relative change below `least_change` is rounding, as when an expert gets other tokens.
    """
    model, layers = reader.language_model, info.decoder_layers(reader.language_model)
    modules = {name: part for name, part in model.named_modules() if not _holds(part, layers)}
    modules = {name: part for name, part in modules.items() if part is not model.get_output_embeddings()}
    trace = _Trace(least_change)
    with ExitStack() as stack:
        attending = stack.enter_context(dispatch.attending_modules(model))
        for name, module in modules.items():
            hook = functools.partial(trace.after, name)
            stack.enter_context(module.register_forward_hook(hook, with_kwargs=True))
        for row in (_FIRST_ROW, _SECOND_ROW):
            ids = readings.tiny_batch(model, reader.device, (row,)).input_ids
            reader.model(input_ids=ids, attention_mask=torch.ones_like(ids), **reader.options)
            trace.compares = True
    # A layer of the same class can be too weak to show it, in this row or before it is trained.
    kinds = {type(modules[name]) for name in trace.leaking if attending.isdisjoint(modules[name].modules())}
    names = [name for name, module in modules.items() if type(module) in kinds and name in trace.projections]
    outermost = [name for name in names if not any(name.startswith(f"{other}.") for other in names)]
    covered = {part for name in outermost for part in modules[name].modules()}
    if any(isinstance(part, nn.Conv1d) and part not in covered for part in layers.modules()):
        raise Unsupported("its convolution or state-space layers would carry one row into the next")
    return tuple(RecurrentLayer(name, *trace.projections[name]) for name in outermost)


class _Trace:
    def __init__(self, least_change: float) -> None:
        self.compares = False
        self.leaking: set[str] = set()
        self.projections: dict[str, tuple[tuple[str, ...], str | None]] = {}
        self._least_change = least_change
        self._first: defaultdict[str, list[_Call | None]] = defaultdict(list)
        self._seen: defaultdict[str, dict[str, _Call]] = defaultdict(dict)  # by their parent

    def after(
        self, name: str, module: nn.Module, args: object, kwargs: object, result: Tensor | tuple
    ) -> object:
        inputs = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor)]
        output = cast(Tensor, result[0] if isinstance(result, tuple) and result else result)
        by_token = bool(inputs) and _is_by_token(inputs[0]) and _is_by_token(output)
        if not self.compares:
            self._first[name].append(_Call([x.clone() for x in inputs], output.clone()) if by_token else None)
            if by_token:
                self._note_projections(name, module, _Call(inputs, output))
            return None
        first = self._first[name].pop(0) if self._first[name] else None
        if not by_token or first is None or not _same_later(inputs, first.inputs):
            return None
        now, before = output[:, _CHANGED:], first.output[:, _CHANGED:]
        change = (now.float() - before.float()).norm(dim=-1)
        if (change > self._least_change * before.float().norm(dim=-1)).any():
            self.leaking.add(name)
        mended = torch.cat([output[:, :_CHANGED], before], dim=1)
        return (mended, *result[1:]) if isinstance(result, tuple) else mended

    def _note_projections(self, name: str, module: nn.Module, call: _Call) -> None:
        inner, shape = self._seen.pop(name, {}), call.inputs[0].shape
        last = next((child for child, found in inner.items() if found.output is call.output), None)
        entries = (child for child, found in inner.items() if found.inputs[0].shape == shape)
        self.projections[name] = tuple(child for child in entries if child != last), last
        if hasattr(module, "in_features"):  # as every linear layer has, adapted or quantised
            parent, _, child = name.rpartition(".")
            self._seen[parent][child] = call


def _holds(module: nn.Module, layers: nn.ModuleList) -> bool:
    return any(part is layers for part in module.modules())


def _is_by_token(value: object) -> bool:
    return isinstance(value, Tensor) and value.shape[:2] == (1, _LENGTH)


def _same_later(inputs: list[Tensor], first: list[Tensor]) -> bool:
    def later(value: Tensor) -> Tensor:
        return value[:, _CHANGED:] if _is_by_token(value) else value

    return len(inputs) == len(first) and all(map(torch.equal, map(later, inputs), map(later, first)))
