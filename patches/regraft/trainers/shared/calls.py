"""Answer a model call that a trainer was about to make, from the scorer or else from the model itself."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from regraft.core import notices
from regraft.core.changes import overriding_all
from regraft.engine import devices, models, ranks, structure, traits
from regraft.engine.head.softmax import Request
from regraft.engine.media import spelling
from regraft.engine.probe import media as media_probe
from regraft.engine.probe import planner
from regraft.engine.scoring import scorer
from regraft.engine.scoring.batch import Batch, Scores
from regraft.engine.scoring.lazy_logits import LazyLogits
from regraft.engine.scoring.plan import Plan
from regraft.engine.unsupported import Unsupported
from regraft.trainers.shared.assumptions import Assumptions
from regraft.upstream import releases

Score = Callable[[nn.Module, Plan, Batch, Request], Scores]

_HANDLED = {"input_ids", "attention_mask", "use_cache", "logits_to_keep", "output_router_logits"}
_UNREAD = {"output_hidden_states"}  # asked for by old DPO; the rules verify that nothing reads them
SEEN = "the user's code sees the layers' inputs"


@dataclass(frozen=True)
class Call:
    assumptions: Assumptions
    model: nn.Module
    inputs: dict[str, Any]
    request: Request
    refusal: str | None = None  # the trainer's own reason to run stock code
    score: Score = scorer.score
    is_announced: bool = False  # the user has been told why this batch may not be packed
    check: Callable[[Plan, Batch], None] | None = None  # the trainer's last word; raises Unsupported
    stock_tokens: int | None = None  # of stock's batch, if `inputs` has another shape

    @property
    def patch(self) -> str:
        return self.assumptions.spec.name

    def logits(self, scored: Tensor) -> Any:
        """In place of `model(**inputs)`, where TRL reads `.logits` at the scored tokens."""
        scores = self.scores(scored, trls_head=None, handled=_HANDLED)
        if scores is None:
            return self.model(**self.inputs)
        following = self.inputs["input_ids"].roll(-1, dims=1)
        targets = following.new_zeros(len(scores.values["log_probs"]))
        targets[scores.slots[:, -following.shape[1] :]] = following
        slots = scores.slots[:, -int(self.inputs.get("logits_to_keep", 0)) :]
        lazy = LazyLogits(scores, slots, targets, self.request.temperature, self.real_logits())
        return SimpleNamespace(logits=lazy, aux_loss=scores.aux_loss)

    def fused(self) -> Any:
        """In place of `model(**inputs, fused_lm_head=True)`."""
        # This head is tiled too, so ours may exceed it only by what packing frees.
        frugal = dataclasses.replace(self, request=dataclasses.replace(self.request, room=0))
        scored = self.inputs["labels"] != -100
        scores = frugal.scores(scored, self.trls_head(), _HANDLED | {"labels", "support_ids"})
        if scores is None:
            return self.model(**self.inputs, fused_lm_head=True)
        wanted = {"log_probs", *self.request.extras}
        return SimpleNamespace(aux_loss=scores.aux_loss, **{name: scores[name] for name in wanted})

    def trls_head(self) -> planner.CallersHead | None:
        """TRL's own head, where it has one that runs here."""
        on_cpu = devices.is_host(self.inputs["input_ids"].device)
        if not releases.has(releases.FUSED_HEAD_ON_CPU if on_cpu else releases.FUSED_HEAD):
            return None
        return planner.CallersHead(_with_trls_head, self.request.temperature)

    def plan(self, trls_head: planner.CallersHead | None, handled: set[str] = _HANDLED) -> Plan:
        """Raises Unsupported if the call must be stock's: with no reason if the user has been told it."""
        spec, inputs = self.assumptions.spec, self.inputs
        is_void, refusal = not self.assumptions.hold(spec.head), self.refusal
        if models.language_model(self.model) is not None:
            refusal = refusal or traits.passing_obstacle(self.model)
        if unknown := set(inputs) - handled - _UNREAD - spelling.NAMES:
            refusal = refusal or f"the model is called with {', '.join(sorted(unknown))}"
        refuse_together(self.model, "" if is_void else refusal)
        aux_loss = bool(inputs.get("output_router_logits"))
        plan = planner.plan_for(self.model, inputs["input_ids"].device, aux_loss, trls_head)
        if self.assumptions.hold(spec.packing):
            return plan
        return dataclasses.replace(plan, tier="rows", reason=SEEN, trims_columns=False)

    def scores(
        self, scored: Tensor, trls_head: planner.CallersHead | None, handled: set[str] = _HANDLED
    ) -> Scores | None:
        """None if the call must be stock's, which the user has then been told."""
        try:
            plan = self.plan(trls_head, handled)
            plan, batch = media_probe.prepared(self.model, plan, self._batch(scored))
            if self.check:
                self.check(plan, batch)
        except Unsupported as reason:
            stock(self.patch, str(reason))
            return None
        scores = self.score(self.model, plan, batch, self.request)
        self._report(plan, batch, scores)
        refuse_second_derivatives(self.patch, scores.values["log_probs"])
        return scores

    def _batch(self, scored: Tensor) -> Batch:
        inputs = self.inputs
        return Batch(
            inputs["input_ids"],
            inputs["attention_mask"],
            scored,
            media(inputs),
            bool(inputs.get("output_router_logits")),
            support=inputs.get("support_ids"),
            stock_tokens=self.stock_tokens,
        )

    def _report(self, plan: Plan, batch: Batch, scores: Scores) -> None:
        count(self.patch, self.model, plan, scores.tier, batch.stock_size, scores.tokens)
        if scores.idle_rows:
            notices.count(self.patch, "rows without a backward pass", scores.idle_rows)
        if scores.tier != "packed" and not (self.is_announced or scores.reason == SEEN):
            notices.fallback(self.patch, f"tier: rows (padded, with the tiled head), because {scores.reason}")

    def real_logits(self) -> Callable[[str], Tensor]:
        """They may be asked for after TRL has left the block that switched its adapter and gradients off."""
        model = models.without_ddp(self.model)
        adapters, gradients = models.adapter_snapshot(model), torch.is_grad_enabled()
        computed: list[Tensor] = []

        def real(operation: str) -> Tensor:
            if not computed:
                notices.count(self.patch, "full logits")
                notices.fallback(self.patch, f"the full logits are computed after all, for {operation}")
                with overriding_all(adapters), torch.set_grad_enabled(gradients):
                    computed.append(model(**self.inputs).logits)
            return computed[0]

        return real


def count(patch: str, model: nn.Module, plan: Plan, tier: str, padded: int, computed: int) -> None:
    """Record a call that was not stock's, with its tokens."""
    notices.count(patch, tier)
    notices.count(patch, "padded tokens", padded)
    notices.count(patch, "computed tokens", computed)
    if tier == "packed":
        notices.note(patch, "tier: packed")
    if plan.traits.has_dropout and model.training:
        notices.note(patch, "dropout is on, so the random draws may differ from stock's")


def stock(patch: str, reason: str) -> None:
    notices.count(patch, "stock")
    if reason:
        notices.fallback(patch, f"tier: stock, because {reason}")


def on_any_rank(model: nn.Module, flag: bool) -> bool:
    """A sharded model's ranks must make the same passes. Any other's may each go its own way."""
    if not ranks.are_connected():
        return flag
    key = models.is_sharded, torch.is_grad_enabled()
    is_sharded = structure.of(model).derived(key, lambda: models.is_sharded(model))
    return ranks.anyone(flag) if is_sharded else flag


def refuse_together(model: nn.Module, reason: str | None) -> None:
    """Raises Unsupported if there is a reason, even an empty one, here or on a rank that shares the model."""
    if on_any_rank(model, reason is not None):
        raise Unsupported("another rank's batch needs it" if reason is None else reason)


def refuse_second_derivatives(patch: str, result: Tensor) -> None:
    def refuse(_: Tensor) -> None:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "A gradient is taken with create_graph=True, but regraft's head and fused layers have no "
                f"second derivatives. Set REGRAFT_DISABLE={patch}, or take it in a method of your trainer's "
                "subclass."
            )

    if result.grad_fn is not None:
        result.register_hook(refuse)


def media(inputs: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in inputs.items() if name in spelling.NAMES and value is not None}


def odd_mask(inputs: Mapping[str, Any]) -> str | None:
    """A collator of the user's may give any mask that the model takes, such as a square one for each row."""
    if getattr(inputs["attention_mask"], "shape", None) != inputs["input_ids"].shape:
        return "the attention mask does not have the shape of the tokens"
    return None


def named(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A model's arguments by name. TRL passes at most `input_ids` by position."""
    return dict(zip(["input_ids"], args, strict=bool(args))) | kwargs


def _with_trls_head(model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor | None]:
    output = model(
        input_ids=batch.input_ids,
        attention_mask=batch.attention_mask,
        labels=batch.input_ids.masked_fill(~batch.scored, -100),
        fused_lm_head=True,
        **({"output_router_logits": True} if batch.aux_loss else {}),
    )
    return output.log_probs, output.aux_loss if batch.aux_loss else None
