"""Find the modules that could take packed tokens in a padded pass. The search then tries them."""

import functools
from collections import defaultdict
from contextlib import ExitStack

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from regraft.engine.model import info
from regraft.engine.packing.tokenwise import TokenwiseModules
from regraft.engine.probe.readings import Reader, relative_error

_EXPERTS = ("experts", "shared_expert", "shared_experts", "shared_mlp")
_MLPS = ("mlp", "feed_forward", "ffn", "block_sparse_moe")


@torch.no_grad()
def candidates(reader: Reader, least_change: float) -> list[TokenwiseModules]:
    """The most saving first: whole MLPs, experts without their router, and then only linear layers.

    A balancing loss reads the router's result for every padded token, so it rules the first out.
    """
    model = reader.language_model
    head = set(model.get_output_embeddings().modules())
    modules = {name: part for name, part in model.named_modules() if part not in head}
    trace = _Trace(
        reader, {n: x for n, x in modules.items() if _is_linear(x) or _last(n) in _EXPERTS + _MLPS}
    )
    by_row = trace.names_that_take(reader.batch.input_ids.shape)
    # One expert's layers get the tokens that are sent to it, which can be all of them by chance.
    flat = {
        name for name in trace.names_that_take((reader.batch.input_ids.numel(),)) if ".experts." not in name
    }
    usable = by_row | flat
    usable -= trace.names_that_mix(_outermost(usable), least_change)

    found = []
    for blocks in (_MLPS + _EXPERTS, _EXPERTS, ()):
        chosen = _outermost({name for name in usable if _is_linear(modules[name]) or _last(name) in blocks})
        inside = {part for name in chosen for part in modules[name].modules()}
        # Dropout elsewhere would make two rows differ even where their tokens agree.
        if chosen and not any(info.drops_out(part) for part in modules.values() if part not in inside):
            found.append(TokenwiseModules(tuple(sorted(chosen & by_row)), tuple(sorted(chosen & flat))))
    return list(dict.fromkeys(found))


class _Trace:
    """The first tensor that went into each call of some modules, and the first that came out."""

    def __init__(self, reader: Reader, modules: dict[str, nn.Module]) -> None:
        self._reader, self._modules = reader, modules
        self._calls: defaultdict[str, list[tuple[torch.Size, Tensor]]] = defaultdict(list)

        def note(name: str, _: nn.Module, args: object, kwargs: object, result: object) -> None:
            self._calls[name].append((_first((args, kwargs)).shape, _first(result).clone()))

        with ExitStack() as stack:
            for name, module in modules.items():
                stack.enter_context(
                    module.register_forward_hook(functools.partial(note, name), with_kwargs=True)
                )
            self._run()

    def names_that_take(self, tokens: tuple[int, ...]) -> set[str]:
        """Those whose tensors all begin with these sizes."""

        def fits(shape: torch.Size) -> bool:
            return shape[:-1][: len(tokens)] == tokens

        return {
            name for name, calls in self._calls.items() if all(fits(x) and fits(y.shape) for x, y in calls)
        }

    def names_that_mix(self, names: set[str], least_change: float) -> set[str]:
        """Those that give a token another result when the tokens come in reverse, as RWKV's MLP does.

        Half precision could hide that in the log-probs. Each result is then replaced by the first pass's, so
        that a difference shows only in the module that makes it.
        """
        shape, mixing = self._reader.batch.input_ids.shape, set()
        earlier = {name: iter(self._calls[name]) for name in names}

        def reverse(value: Tensor) -> Tensor:
            if value.shape[:2] == shape:
                return value.flip(1)
            return value.flip(0) if value.shape[:1] == (shape.numel(),) else value

        def before(_: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
            return tree_map_only(Tensor, reverse, (args, kwargs))

        def after(name: str, _: nn.Module, __: object, result: object) -> object:
            found, wanted = _first(result), next(earlier[name])[1]
            if relative_error(reverse(found), wanted) > least_change:
                mixing.add(name)
            return tree_map_only(Tensor, lambda value: wanted if value is found else reverse(value), result)

        with ExitStack() as stack:
            for name in names:
                module = self._modules[name]
                stack.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(functools.partial(after, name)))
            self._run()
        return mixing

    def _run(self) -> None:
        reader, batch = self._reader, self._reader.batch
        reader.model(input_ids=batch.input_ids, attention_mask=batch.attention_mask, **reader.options)


def _first(values: object) -> Tensor:
    return next((value for value in tree_leaves(values) if isinstance(value, Tensor)), torch.empty(0))


def _is_linear(module: nn.Module) -> bool:
    """Adapted and quantised layers count, and so does GPT-2's `Conv1D`."""
    return hasattr(module, "in_features") or type(module).__name__ == "Conv1D"


def _last(name: str) -> str:
    return name.rpartition(".")[2]


def _outermost(names: set[str]) -> set[str]:
    return {name for name in names if not any(name[:end] in names for end, x in enumerate(name) if x == ".")}
