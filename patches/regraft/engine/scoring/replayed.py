"""Replay a packed pass through the decoder's layers as CUDA graphs, where the host would be the limit.

The embeddings and the head stay outside. Whatever cannot be captured runs from Python, as it did before.
"""

import functools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from regraft.core import authors, notices, state
from regraft.core.changes import Override, overriding_all
from regraft.engine import memory
from regraft.engine.attention import dispatch
from regraft.engine.attention.bucketed import Bucket, BucketedAttention, Tables, TooLong
from regraft.engine.device import compute_dtype, has_pluggable_allocator, kernels_of, uses_tf32
from regraft.engine.errors import is_out_of_memory, summarize
from regraft.engine.graphs.host_syncs import NotCapturable
from regraft.engine.graphs.passes import CapturedPass, Pool
from regraft.engine.isolation import save_rng
from regraft.engine.kernels.selfcheck import Mismatch
from regraft.engine.model import structure, user_hooks
from regraft.engine.model.protocols import Forward, Inputs, LanguageModel, Output
from regraft.engine.model.settings import Settings
from regraft.engine.model.wrappers import forward_name
from regraft.engine.packing.prefix_tree import Layout, Row, pack
from regraft.engine.scoring import headroom
from regraft.engine.scoring.buckets import MOST_COST, Demand
from regraft.engine.scoring.plan import Plan

CAPTURES, REPLAYS = "passes captured", "passes replayed"  # keys of the report
WITHOUT = "training runs without CUDA graphs"

_OWN_INPUTS = {"input_ids", "attention_mask", "position_ids"}
_MOST_ROLES = 8


@dataclass(frozen=True)
class _Graph:
    tables: Tables
    captured: CapturedPass
    signature: Hashable  # of the call that was captured
    output_type: type


class _Role:
    """The graphs of a model with one set of settings: as the policy, as the reference, or in evaluation."""

    def __init__(self, model: LanguageModel, key: Hashable) -> None:
        self.key, self.settings = key, Settings(model)
        self.modules = self.settings.modules
        self.demand = Demand(headroom.sizes_of(model)[0].host_bound_tokens, memory.steps_to_hold())
        self.is_refused, self.most_tokens = False, float("inf")
        self.release()

    def weights(self) -> Iterator[Tensor]:
        return (w for module in self.modules for w in module._parameters.values() if w is not None)

    def release(self) -> None:
        """All at once: a graph that ends takes with it the cuBLAS workspace that the others use."""
        self.graphs: dict[Bucket, _Graph] = {}
        self.pool: Pool | None = None
        self.nbytes = 0

    def refuse(self, reason: str, tell: Callable[[str, str], None] = notices.note) -> None:
        self.release()
        self.is_refused = True
        tell(headroom.TOPIC, f"{WITHOUT}, because {reason}")


class _Roles(list[_Role]):
    has_given_up = False


class Replay:
    """One pass. Under `overrides`, the call of the model's backbone is answered by a graph."""

    def __init__(self, model: LanguageModel, plan: Plan, layout: Layout, role: _Role, bucket: Bucket) -> None:
        self._model, self._plan, self._layout, self._role, self._bucket = model, plan, layout, role, bucket
        self.captures, self.has_run = bucket not in role.graphs, False
        backbone, self._is_called = model.base_model, False
        self._own_forward: Forward = getattr(backbone, forward_name(backbone))
        self.overrides: list[Override] = [(backbone, forward_name(backbone), self._forward)]

    def end(self) -> None:
        if not self._is_called:
            self._role.refuse("the model calls its layers in a way of its own")

    def _forward(self, *args: Tensor, **kwargs: object) -> Output:
        self._is_called = True
        inputs: Inputs = dict(zip(["input_ids"], args, strict=False)) | kwargs
        options = {name: value for name, value in inputs.items() if name not in _OWN_INPUTS}
        is_plain = all(value is None or type(value) in (bool, int) for value in options.values())
        if not (is_plain and len(args) <= 1 and all(isinstance(inputs.get(x), Tensor) for x in _OWN_INPUTS)):
            self._role.refuse("the model gives its layers other inputs than the tokens and their positions")
            return self._own_forward(*args, **kwargs)
        embedded = self._model.get_input_embeddings()(inputs["input_ids"])
        signature = (
            *(tuple(options.items()), embedded.dtype, embedded.requires_grad and torch.is_grad_enabled()),
            *(compute_dtype(embedded), uses_tf32(embedded.device)),
        )
        if self.captures:
            self._try_capture(embedded, options, signature)
        graph = self._role.graphs.get(self._bucket)
        if graph is None or graph.signature != signature:
            with overriding_all(self._given(inputs["input_ids"], embedded)):
                return self._own_forward(*args, **kwargs)
        self.has_run = True
        notices.count(headroom.TOPIC, REPLAYS)
        hidden = graph.captured(functools.partial(graph.tables.load, self._layout), embedded)
        return graph.output_type(last_hidden_state=hidden)

    def _try_capture(self, embedded: Tensor, options: Inputs, signature: Hashable) -> None:
        role, restore_rng = self._role, save_rng(embedded.device)
        try:
            self._capture(embedded, options, signature)
        except TooLong:
            role.most_tokens = self._bucket.tokens - 1
        except NotCapturable as refusal:
            role.refuse(str(refusal))
        except Mismatch as mismatch:
            role.refuse(str(mismatch), notices.fallback)
        except notices.RegraftError:
            raise
        except Exception as error:  # a capture can fail in any way; a fault of the model will show again
            if not is_out_of_memory(error):
                return role.refuse(f"capturing it failed ({summarize(error)})", notices.fallback)
            role.release()
            role.most_tokens = self._bucket.tokens // 2
        finally:
            restore_rng()

    def _capture(self, embedded: Tensor, options: Inputs, signature: Hashable) -> None:
        role, bucket, device, plan = self._role, self._bucket, embedded.device, self._plan
        memory.spend(device, _capture_bytes(self._model, role, bucket))  # or it would count as stock's peak
        tables, types = Tables(bucket, device), []
        switches = (m for m in role.modules if vars(m).get("gradient_checkpointing"))
        keeping: list[Override] = [(module, "gradient_checkpointing", False) for module in switches]

        def run(given: Tensor) -> Tensor:
            attention = BucketedAttention(tables, plan.window_of)
            mask = dispatch.carrier_mask(self._model, attention, bucket.tokens, device)
            own = {"input_ids": tables.input_ids, "attention_mask": mask, "position_ids": tables.positions}
            with overriding_all(keeping + self._given(tables.input_ids, given, captures=True)):
                output = self._own_forward(**own, **options)
            if not isinstance(output, dict) or list(output) != ["last_hidden_state"]:
                raise NotCapturable("its layers return more than their hidden states")
            types.append(type(output))
            return output["last_hidden_state"]

        role.pool = role.pool or Pool(role.modules, torch.is_grad_enabled())
        draws = plan.info.has_dropout and self._model.training
        captured = CapturedPass(role.pool, embedded, bucket.tokens, draws)
        tables.load(
            pack([Row(np.array(self._layout.tokens[:1]))])
        )  # not this batch, so that a frozen value shows
        captured.capture(run)
        load = functools.partial(tables.load, self._layout)
        timing = captured.check(run, load, embedded, plan.tolerance)
        if timing and (cost := timing.replayed / timing.from_python) > 0.5:  # less says little of larger ones
            role.demand.busy_tokens = min(role.demand.busy_tokens, bucket.tokens / cost)
            if cost > MOST_COST:
                notices.note(headroom.TOPIC, f"a CUDA graph of {bucket.tokens:,} tokens saves no time")
                return role.release()
        role.nbytes += _bytes(self._model, role, bucket)
        role.graphs[bucket] = _Graph(tables, captured, signature, types[0])
        memory.hold(device, role)
        notices.count(headroom.TOPIC, CAPTURES)

    def _given(self, input_ids: Tensor, embedded: Tensor, captures: bool = False) -> list[Override]:
        """The embeddings have been called already, with their hooks."""
        embeddings = self._model.get_input_embeddings()

        def call(asked: Tensor) -> Tensor:
            if (asked.data_ptr(), asked.shape) == (input_ids.data_ptr(), input_ids.shape):
                return embedded
            if captures:
                raise NotCapturable("it embeds other tokens than it is given")
            return embeddings._call_impl(asked)

        return [(embeddings, "_compiled_call_impl", call)]  # `__call__` looks here first


def for_pass(model: LanguageModel, plan: Plan, layout: Layout, device: torch.device) -> Replay | None:
    """A replay of this layout, if a graph takes it or one is worth capturing. The layout has only text."""
    if not (memory.steps_to_hold() and memory.may_spend(device) and kernels_of(device).capture):
        return None
    if plan.is_sharded or plan.recurrent_layers or plan.info.has_experts or plan.info.has_layerdrop:
        return None
    # Whether a graph is used depends on timings, and it rounds in its own way.
    if torch.are_deterministic_algorithms_enabled() or torch.is_inference_mode_enabled():
        return None
    if len(layout.tokens) > headroom.sizes_of(model)[0].host_bound_tokens:
        return None
    if (role := _role(model, plan, device)) is None or role.is_refused:
        return None
    if role.graphs and not next(iter(role.graphs.values())).captured.is_intact():
        role.release()
    need = Bucket.of(layout)
    bucket = role.demand.worth_capturing(need, role.graphs, memory.steps_to_hold())
    if (
        bucket
        and bucket.tokens <= role.most_tokens
        and _capture_bytes(model, role, bucket) <= headroom.spare_bytes(model)
    ):
        if not (obstacle := _obstacle(model, role, device)):
            return Replay(model, plan, layout, role, bucket)
        role.refuse(obstacle)
    bucket = role.demand.serving(need, role.graphs)
    return bucket and Replay(model, plan, layout, role, bucket)


def _role(model: LanguageModel, plan: Plan, device: torch.device) -> _Role | None:
    roles = state.part(model, _Roles)
    key = torch.is_grad_enabled(), plan.fusion, plan.window_of, device, dispatch.backends_key(model)
    for role in roles:
        if role.key == key and role.settings.is_current():
            return role
    if len(roles) == _MOST_ROLES and not roles.has_given_up:
        roles.has_given_up = True
        while roles:
            roles.pop().refuse("the settings of its layers keep changing")
    if roles.has_given_up or model.base_model is model:
        return None
    roles.append(_Role(model, key))
    return roles[-1]


def _obstacle(model: LanguageModel, role: _Role, device: torch.device) -> str | None:
    """A replay runs no Python, so even a harmless hook would miss its calls."""
    tables = structure.filled_hook_tables(role.modules)
    hooks = (hook for table in tables for hook in table.values() if not authors.is_library_code(hook))
    own = (m.forward for m in role.modules if not structure.runs_own_forward(m))
    attention = (function for function in dispatch.functions(model) if not authors.is_library_code(function))
    if (code := next(iter([*hooks, *own, *attention, *user_hooks.custom_forwards(model)]), None)) is not None:
        return f"{authors.name(code)} runs in its layers"
    if any(weight.device != device for weight in role.weights()):
        return "its layers lie on several devices"
    return "the allocator is not torch's own" if has_pluggable_allocator(device) else None


def _capture_bytes(model: LanguageModel, role: _Role, bucket: Bucket) -> int:
    """The run before the capture has activations of its own."""
    return 2 * _bytes(model, role, bucket)


def _bytes(model: LanguageModel, role: _Role, bucket: Bucket) -> int:
    """What one more graph holds, at most. The first also has the gradients, and a buffer for them."""
    (sizes, layer_bytes), trains = headroom.sizes_of(model), torch.is_grad_enabled()
    gradients = sum(w.nbytes for w in role.weights() if w.requires_grad) if trains and not role.graphs else 0
    copies = sizes.kv_bytes(bucket.copies) if trains else 0
    return bucket.tokens * sizes.pass_bytes(layer_bytes, trains, keeps_all=True) + copies + 2 * gradients
