"""Put a model's fused layers in place for the length of a pass."""

import functools
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from regraft.core.changes import Override, overriding_all
from regraft.engine import devices, models, recomputing, structure
from regraft.engine.attention import masks
from regraft.engine.layers import gates, hub, lora, norms, rotary

TOPIC = "layers"
KINDS = NORMS, ROTARY, GATES, ADAPTERS = "norms", "rotary embedding", "gated MLPs", "LoRA"

_CHECKPOINT = "_gradient_checkpointing_func"


@dataclass(frozen=True)
class Recipe:
    """What the probe has allowed."""

    kinds: frozenset[str] = frozenset()
    groups: tuple[tuple[str, ...], ...] = ()  # names of LoRA layers that share their input


def candidates(model: nn.Module, device: torch.device, run: Callable[[], Any]) -> Recipe:
    """All that can be fused in this model. `run` makes a forward pass."""
    modules = structure.of(model).modules
    with lora.finding_groups(modules) as groups:
        run()
    kinds = {NORMS, ROTARY, ADAPTERS} | ({GATES} if devices.has_triton(device) else set())
    found = _Fusion(modules, Recipe(frozenset(kinds))).found
    return Recipe(frozenset(found), tuple(groups))


def hub_rivals(model: Any, recipe: Recipe) -> dict[str, Callable[[], bool]]:
    """For each of these kinds that has a kernel from the Hub, a function that says if that one is faster."""
    modules, rivals = structure.of(model).modules.values(), {}
    with_kernel = [m for m in modules if any(map(structure.runs_hub_kernel, (m, *m.children())))]
    for kind, fused_forward in ((NORMS, norms.fused_forward), (GATES, gates.fused_forward)):
        pairs = ((module, fused_forward(module)) for module in with_kernel)
        if pair := next(((module, ours) for module, ours in pairs if ours), None):
            rivals[kind] = functools.partial(_module_is_faster, *pair, model.dtype)
    if rotation := rotary.hub_kernel(modules):
        rivals[ROTARY] = functools.partial(_rotation_is_faster, rotation, model.device, model.dtype)
    return {kind: race for kind, race in rivals.items() if kind in recipe.kinds}


def _module_is_faster(module: Any, ours: Callable[..., Tensor], dtype: torch.dtype) -> bool:
    weight = next(module.parameters())
    widths = [part.in_features for part in module.children() if hasattr(part, "in_features")]
    width = statistics.mode(widths or [len(weight)])  # two of an MLP's three projections take its input
    hidden = torch.ones(1, hub.TOKENS, width, dtype=dtype, device=weight.device)
    return hub.is_faster(module.forward, ours, [hidden.requires_grad_()])


def _rotation_is_faster(rotation: nn.Module, device: Any, dtype: Any) -> bool:
    states = torch.ones(2, 1, hub.TOKENS, 8, 128, dtype=dtype, device=device).transpose(2, 3)
    tables = torch.ones(2, 1, hub.TOKENS, 128, dtype=dtype, device=device)
    return hub.is_faster(rotation, rotary.rotated, [*(x.detach().requires_grad_() for x in states), *tables])


@contextmanager
def fused(model: nn.Module, recipe: Recipe, weights_rest: bool = False) -> Iterator[None]:
    """For the passes in the block, and again wherever transformers' checkpointing repeats a part of one.

    With `weights_rest`, no weight changes and no gradient is wanted in the block, so each is cast only once.
    """
    known = structure.of(model)
    fusion = known.derived(recipe, lambda: _Fusion(known.modules, recipe))
    rotation = rotary.overrides(fusion.rotary_homes)
    more = fusion.holding() if weights_rest else fusion.repeats(rotation)
    with overriding_all(rotation + fusion.changes + more):
        yield


class _Fusion:
    def __init__(self, modules: dict[str, Any], recipe: Recipe) -> None:
        self.found: set[str] = set()
        by_name: defaultdict[str, list[Override]] = defaultdict(list)
        own = {name: module for name, module in modules.items() if structure.runs_own_forward(module)}
        for kind, fused_forward in ((NORMS, norms.fused_forward), (GATES, gates.fused_forward)):
            for name, module in own.items() if kind in recipe.kinds else ():
                if forward := fused_forward(module):
                    by_name[name].append((module, models.forward_name(module), forward))
                    self.found.add(kind)
        adapted = lora.fusable(modules) if ADAPTERS in recipe.kinds else {}
        together = [names for names in recipe.groups if all(name in adapted for name in names)]
        alone = adapted.keys() - {name for names in together for name in names}
        self._groups = []
        for names in (*together, *((name,) for name in alone)):
            self._groups.append(group := lora.Group([adapted[name] for name in names]))
            by_name[names[0]].append((group, "waiting", None))  # so that nothing outlasts an interrupted pass
            for name, layer, forward in zip(names, group.layers, group.forwards, strict=True):
                by_name[name].append((layer, models.forward_name(layer), forward))
            self.found.add(ADAPTERS)
        self.rotary_homes = rotary.homes(modules.values()) if ROTARY in recipe.kinds else []
        if rotary.overrides(self.rotary_homes):
            self.found.add(ROTARY)

        def within(owner: str) -> list[Override]:
            return [c for name in by_name if name.startswith(owner) for c in by_name[name]]

        self.changes = within("")
        self._owners = [
            (module, within(f"{name}."))
            for name, module in modules.items()
            if hasattr(module, "gradient_checkpointing")
        ]
        self._matrices = [module for module in modules.values() if lora.is_matrix(module)]

    def repeats(self, everywhere: list[Override]) -> list[Override]:
        return [
            (owner, _CHECKPOINT, recomputing.repeating(vars(owner)[_CHECKPOINT], everywhere + changes))
            for owner, changes in self._owners
            if _CHECKPOINT in vars(owner)
        ]

    def holding(self) -> list[Override]:
        changes: list[Override] = [(group, "held", {}) for group in self._groups]
        # Autocast keeps the same copies, of the weights that train, but only until the end of each pass.
        return changes + [
            (module, models.forward_name(module), functools.partial(_linear, module, {}))
            for module in self._matrices
            if module._parameters["weight"].requires_grad and module.weight.dtype == torch.float32
        ]


def _linear(module: Any, held: dict[torch.dtype, Any], hidden: Tensor) -> Tensor:
    dtype = masks.compute_dtype(module.weight)
    if dtype not in held:
        held[dtype] = [
            None if weight is None else weight.to(dtype) for weight in (module.weight, module.bias)
        ]
    return nn.functional.linear(hidden, *held[dtype])
