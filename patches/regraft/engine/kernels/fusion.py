"""Put a model's fused layers in place for the length of a pass."""

import functools
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn

from regraft.core import notices
from regraft.core.changes import Override, overriding_all
from regraft.engine.device import compute_dtype, kernels_of
from regraft.engine.kernels import lora, rms_norm, rope, selfcheck, swiglu, tiling
from regraft.engine.kernels.lora_matmuls import Frozen
from regraft.engine.model import structure
from regraft.engine.model.distributed import gathers_weights
from regraft.engine.model.protocols import LanguageModel
from regraft.engine.model.wrappers import CHECKPOINT_FUNCTIONS, checkpoint_with, forward_name

TOPIC = "layers"
KINDS = NORMS, ROPE, MLPS, LORA = "norms", "rotary embedding", "gated MLPs", "LoRA"

_MODULE_KINDS = {NORMS: rms_norm.fused_forward, MLPS: swiglu.fused_forward}
_TIMED_TOKENS = 1024  # few enough that the host's share shows, as it does in training


@dataclass(frozen=True)
class FusionPlan:
    """What the probe has allowed."""

    kinds: frozenset[str] = frozenset()
    groups: tuple[tuple[str, ...], ...] = ()  # names of linear layers that share their input
    closing: tuple[str, ...] = ()  # of the modules that end each layer, in the order of their calls


def candidates(model: nn.Module, device: torch.device, run: Callable[[], object]) -> FusionPlan:
    """All that can be fused in this model. `run` makes a forward pass."""
    modules = structure.of(model).modules
    closing: list[str] = []
    groups = lora.find_groups(modules, lambda: closing.extend(tiling.closing_modules(modules, run)))
    kinds = frozenset(KINDS) - (set() if kernels_of(device).swiglu else {MLPS})
    return FusionPlan(
        frozenset(_FusedLayers(modules, FusionPlan(kinds)).kinds), tuple(groups), tuple(closing)
    )


@contextmanager
def fused(model: nn.Module, plan: FusionPlan, tokens: int = 0) -> Iterator[None]:
    """Fuse the passes in the block, and again wherever checkpointing repeats a part of one.

    If they have so many `tokens` that they count as long rows, the MLPs run in tiles.
    """
    layers = _layers_of(model, plan)
    rotation = rope.overrides(layers.rope_homes)
    tiles = tiling.Tiles(layers.tileable_mlps, plan.closing) if tokens >= tiling.LONG_ROW else None
    if tiled := tiles.outside_checkpoints() if tiles else []:
        notices.note(TOPIC, f"in a pass of {tiling.LONG_ROW:,} tokens or more, the MLPs run in tiles")
    with overriding_all(rotation + layers.overrides + tiled + layers.for_recomputation(rotation, tiles)):
        yield


def for_decoding(model: nn.Module, plan: FusionPlan) -> list[Override]:
    """Fused layers for passes without gradients over constant weights. The list holds each weight's cast."""
    layers = _layers_of(model, plan)
    casts = [] if gathers_weights(model) else layers.cast_once()  # they would undo the sharding
    return rope.overrides(layers.rope_homes) + layers.overrides + casts


def _layers_of(model: nn.Module, plan: FusionPlan) -> "_FusedLayers":
    known = structure.of(model)
    return known.derived(plan, lambda: _FusedLayers(known.modules, plan))


def hub_races(model: LanguageModel, plan: FusionPlan) -> dict[str, Callable[[], bool]]:
    """For each of these kinds that has a kernel from the Hub, a function that says if that one is faster."""
    modules, races = structure.of(model).modules.values(), {}
    with_kernel = [m for m in modules if any(map(structure.runs_hub_kernel, (m, *m.children())))]
    for kind, fused_forward in _MODULE_KINDS.items():
        pairs = ((module, fused_forward(module)) for module in with_kernel)
        if pair := next(((module, ours) for module, ours in pairs if ours), None):
            races[kind] = functools.partial(_race_module, *pair, model.dtype)
    if rotation := rope.hub_kernel(modules):
        races[ROPE] = functools.partial(_race_rope, rotation, model.device, model.dtype)
    return {kind: race for kind, race in races.items() if kind in plan.kinds}


def _race_module(module: nn.Module, ours: Callable[..., Tensor], dtype: torch.dtype) -> bool:
    weight = next(module.parameters())
    widths = [cast(nn.Linear, part).in_features for part in module.children() if hasattr(part, "in_features")]
    width = statistics.mode(widths or [len(weight)])  # two of an MLP's three projections take its input
    hidden = torch.ones(1, _TIMED_TOKENS, width, dtype=dtype, device=weight.device)
    return selfcheck.is_faster(module.forward, ours, [hidden.requires_grad_()])


def _race_rope(rotation: nn.Module, device: torch.device, dtype: torch.dtype) -> bool:
    states = torch.ones(2, 1, _TIMED_TOKENS, 8, 128, dtype=dtype, device=device).transpose(2, 3)
    tables = torch.ones(2, 1, _TIMED_TOKENS, 128, dtype=dtype, device=device)
    inputs = [*(x.detach().requires_grad_() for x in states), *tables]
    return selfcheck.is_faster(rotation, rope.FusedRope(rotation), inputs)


class _FusedLayers:
    def __init__(self, modules: dict[str, nn.Module], plan: FusionPlan) -> None:
        self.kinds: set[str] = set()
        by_name: defaultdict[str, list[Override]] = defaultdict(list)
        own = {name: module for name, module in modules.items() if structure.runs_own_forward(module)}
        for kind, fused_forward in _MODULE_KINDS.items():
            for name, module in own.items() if kind in plan.kinds else ():
                if forward := fused_forward(module):
                    by_name[name].append((module, forward_name(module), forward))
                    self.kinds.add(kind)
        adapted = lora.fusable_layers(modules) if LORA in plan.kinds else {}
        together = list(filter(None, (tuple(filter(adapted.__contains__, names)) for names in plan.groups)))
        alone = adapted.keys() - {name for names in together for name in names}
        self._groups = []
        for names in (*together, *((name,) for name in alone)):
            self._groups.append(group := lora.Group([adapted[name] for name in names]))
            by_name[names[0]].append((group, "pending", None))  # so that nothing outlasts an interrupted pass
            for name, layer, forward in zip(names, group.layers, group.forwards, strict=True):
                by_name[name].append((layer, forward_name(layer), forward))
            self.kinds.add(LORA)
        self.rope_homes = rope.homes(modules.values()) if ROPE in plan.kinds else []
        if rope.overrides(self.rope_homes):
            self.kinds.add(ROPE)

        self._modules, self._by_name = modules, dict(by_name)
        self.overrides = self._within("")
        owners = {name: m for name, m in modules.items() if _may_checkpoint(m)}
        self._checkpointed = [(f"{name}.", m, self._within(f"{name}.")) for name, m in owners.items()]
        self._linears = [cast(nn.Linear, m) for m in modules.values() if structure.is_plain_linear(m)]

    def _within(self, prefix: str) -> list[Override]:
        return [
            override for name, own in self._by_name.items() if name.startswith(prefix) for override in own
        ]

    def for_recomputation(self, everywhere: list[Override], tiles: tiling.Tiles | None) -> list[Override]:
        found: list[Override] = []
        for prefix, owner, inside in self._checkpointed:
            for name in filter(vars(owner).__contains__, CHECKPOINT_FUNCTIONS):
                checkpoint = vars(owner)[name]
                tiled = tiles.in_checkpoint(prefix, checkpoint) if tiles else []
                found.append((owner, name, checkpoint_with(checkpoint, everywhere + inside + tiled)))
        return found

    @functools.cached_property
    def tileable_mlps(self) -> dict[str, tiling.Mlp]:
        found = {}
        for name, module in self._modules.items():
            if tiling.can_be_tiled(module):
                forward = (
                    self._by_name[name][0][2]
                    if name in self._by_name
                    else getattr(module, forward_name(module))
                )
                layer = self._modules.get(name.rpartition(".")[0])
                found[name] = tiling.Mlp(module, forward, self._within(f"{name}."), layer)
        return found

    def cast_once(self) -> list[Override]:
        # Autocast keeps the same copies, of the weights that train, but only until the end of each pass.
        trained = [m for m in self._linears if m.weight.requires_grad and m.weight.dtype == torch.float32]
        linears: list[Override] = [(m, forward_name(m), CastLinear(m)) for m in trained]
        return linears + [(group, name, {}) for group in self._groups for name in ("cast_factors", "norms")]


def _may_checkpoint(module: nn.Module) -> bool:
    return hasattr(module, "gradient_checkpointing") or CHECKPOINT_FUNCTIONS[1] in vars(module)


class CastLinear:
    """A linear layer's `forward` that casts its weights only once."""

    def __init__(self, module: nn.Linear) -> None:
        self._module = module
        self._casts: dict[torch.dtype, Frozen] = {}

    def __call__(self, hidden: Tensor) -> Tensor:
        return nn.functional.linear(hidden, *self.weights())

    def weights(self) -> Frozen:
        weight, bias, dtype = self._module.weight, self._module.bias, compute_dtype(self._module.weight)
        if dtype not in self._casts:
            self._casts[dtype] = Frozen(weight.to(dtype), None if bias is None else bias.to(dtype))
        return self._casts[dtype]
