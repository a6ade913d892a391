"""What spare memory buys a pass: more tokens, and layers that keep their activations."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from regraft.core import notices, state
from regraft.core.changes import Override
from regraft.engine import memory
from regraft.engine.device import allocated_bytes
from regraft.engine.model import info
from regraft.engine.model.protocols import LanguageModel
from regraft.engine.model.wrappers import CHECKPOINT_FUNCTIONS, Checkpoint, is_reentrant, unwrap
from regraft.engine.scoring import cost_model
from regraft.engine.scoring.plan import Plan

# The report's topic and its keys.
TOPIC, KEPT, RECOMPUTED = "spare-memory", "layers that kept their activations", "layers recomputed"


@dataclass
class _Measured:
    """Of one model."""

    layers: list[nn.Module]
    devices: list[torch.device]
    stock_tokens: int = 0  # of its largest pass with gradients while stock's peak was being measured
    layer_bytes: int = 0  # the most that a layer has kept for a token


def _measured(model: LanguageModel) -> _Measured:
    return state.part(model, _unmeasured, model)


def _unmeasured(model: LanguageModel) -> _Measured:
    layers = list(info.decoder_layers(model))
    weights = (weight for layer in layers for weight in layer.parameters())
    return _Measured(layers, list({weight.device for weight in weights if not weight.is_meta}))


def spare_bytes(model: LanguageModel) -> int:
    """What the next pass may take. On several GPUs, it is as if all layers lay on the fullest one."""
    return min(map(memory.for_training, _measured(model).devices), default=0)


def sizes_of(model: LanguageModel) -> tuple[cost_model.Sizes, int]:
    """The model's sizes, and the bytes that a layer keeps for a token: as measured, or else as estimated."""
    sizes = cost_model.of(model)
    return sizes, max(sizes.layer_bytes, _measured(model).layer_bytes)


def most_tokens(model: nn.Module, stock_tokens: int) -> int:
    """How many packed tokens one pass may hold now, in the current gradient mode. At least `stock_tokens`."""
    language_model = unwrap(model)
    if not (spare := spare_bytes(language_model)):
        return stock_tokens
    sizes, layer_bytes = sizes_of(language_model)
    return sizes.most_tokens(spare, stock_tokens, layer_bytes, torch.is_grad_enabled())


def for_pass(model: LanguageModel, plan: Plan, tokens: int) -> list[Override]:
    """Count a pass against the budget. Under the overrides, as many layers as fit are not recomputed."""
    measured, has_gradients = _measured(model), torch.is_grad_enabled()
    if not memory.is_measured() and has_gradients:
        measured.stock_tokens = max(measured.stock_tokens, tokens)
    spare, (sizes, layer_bytes) = spare_bytes(model), sizes_of(model)
    if not spare:
        return []
    more = max(0, tokens - measured.stock_tokens) * sizes.pass_bytes(layer_bytes, has_gradients)
    for device in measured.devices if more else ():
        memory.spend(device, more)
    # A hook may count on being called again. A sharded model's ranks must gather the same weights in turn.
    keeps = plan.tier == "packed" and not plan.is_sharded
    if not (keeps and has_gradients and sizes.checkpoints and model.training):
        return []
    keeper, name = _Keeper(measured, tokens, tokens * layer_bytes, more, spare), CHECKPOINT_FUNCTIONS[0]
    owners = (owner for owner in (*measured.layers, model.base_model) if name in vars(owner))
    return [(owner, name, functools.partial(keeper.run, vars(owner)[name])) for owner in owners]


@dataclass
class _Keeper:
    """Weighs each layer as it runs. Eager attention, for one, keeps far more than its config tells."""

    measured: _Measured
    tokens: int
    next_layer: int  # the bytes that it is expected to keep
    spent: int
    spare: int

    def run(self, checkpoint: Checkpoint, part: Callable, *inputs: object, **options: object) -> object:
        hidden = inputs[0] if inputs else None
        # A reentrant checkpoint whose input needs no gradient gives its weights none either.
        is_alike = isinstance(hidden, Tensor) and (hidden.requires_grad or not is_reentrant(checkpoint))
        if not (isinstance(hidden, Tensor) and is_alike and self.spent + self.next_layer <= self.spare):
            notices.count(TOPIC, RECOMPUTED)
            return checkpoint(part, *inputs, **options)
        memory.spend(hidden.device, self.spent + self.next_layer)
        before = allocated_bytes(hidden.device)
        output = part(*inputs, **options)
        kept = allocated_bytes(hidden.device) - before or self.next_layer
        self.spent, self.next_layer = self.spent + kept, max(self.next_layer, kept)
        notices.count(TOPIC, KEPT)
        if self.tokens >= self.measured.stock_tokens:  # in a short pass, cast weights would count as tokens'
            self.measured.layer_bytes = max(self.measured.layer_bytes, kept // self.tokens)
        return output
