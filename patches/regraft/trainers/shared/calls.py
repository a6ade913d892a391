"""Answer a model call that a trainer was about to make, from the scorer or else from the model itself."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from types import SimpleNamespace

import torch
from torch import Tensor, nn

from regraft.core import notices
from regraft.core.changes import overriding_all
from regraft.engine.device import is_accelerator
from regraft.engine.errors import Unsupported
from regraft.engine.kernels.logprobs import Request
from regraft.engine.model import distributed, info, structure
from regraft.engine.model.protocols import Inputs
from regraft.engine.model.wrappers import adapter_snapshot, find_language_model, without_ddp
from regraft.engine.packing.images import MEDIA_INPUTS
from regraft.engine.probe import images as image_probe
from regraft.engine.probe import live, planner
from regraft.engine.probe.readings import TrainersHead
from regraft.engine.scoring.batch import Batch, Scores
from regraft.engine.scoring.job import Job
from regraft.engine.scoring.lazy_logits import LazyLogits
from regraft.engine.scoring.plan import Plan
from regraft.trainers.shared import joining, steps
from regraft.trainers.shared.assumptions import Assumptions
from regraft.trainers.shared.joining import Foresight
from regraft.upstream import releases

_HANDLED = {"input_ids", "attention_mask", "use_cache", "logits_to_keep", "output_router_logits"}
_HANDLED |= {"output_hidden_states"}  # asked for by old DPO; the rules verify that nothing reads them
_FOR_FUSED_HEAD = {"labels", "support_ids"}
SEEN = "the user's code sees the layers' inputs"


@dataclass(frozen=True)
class Call:
    """One call of the model. `run` answers it; a trainer that scores otherwise takes its steps itself."""

    assumptions: Assumptions
    model: nn.Module
    inputs: Inputs
    request: Request
    refusal: str | None = None  # the trainer's own reason to run stock code
    # [rows, width]: the tokens at which TRL reads `.logits`. None if it asks for `fused_lm_head=True`.
    scored: Tensor | None = None
    is_announced: bool = False  # the user has been told why this batch may not be packed
    stock_tokens: int | None = None  # of stock's batch, if `inputs` has another shape
    no_grad_rows: Tensor | None = None  # [rows]: no gradient will reach these

    @property
    def patch(self) -> str:
        return self.assumptions.spec.name

    def run(self, foresight: Foresight | None = None) -> object:
        """What TRL gets in place of the model's output."""
        job = self.prepare()
        return self.stock() if job is None else self.answer(job, self.score(job, foresight))

    def prepare(self, checks_trls_head: bool = False) -> Job | None:
        """What to score, or None if the call must be stock's, which the user has then been told."""
        inputs, request, scored = self.inputs, self.request, self.scored
        if scored is None:  # TRL's head is tiled too, so ours may exceed it only by what packing frees
            request, scored, checks_trls_head = (
                replace(request, spare_bytes=0),
                inputs["labels"] != -100,
                True,
            )

        def job_with(plan: Plan) -> Job:
            tables = inputs["input_ids"], inputs["attention_mask"], scored
            more = self.no_grad_rows, inputs.get("support_ids"), self.stock_tokens
            return Job(self.model, plan, Batch(*tables, media(inputs), _balances(inputs), *more), request)

        if not self._refusal() and (job := joining.foreseen(self.assumptions, job_with)):
            return job
        try:
            _, plan, batch, _ = job_with(self.plan(checks_trls_head))
            plan, batch = image_probe.prepare(self.model, plan, batch)
            return Job(self.model, live.check(self.model, plan, batch, self.assumptions.run), batch, request)
        except Unsupported as reason:
            stock(self.patch, str(reason))
            return None

    def plan(self, checks_trls_head: bool) -> Plan:
        """Raises Unsupported if the call must be stock's: with no reason if the user has been told it."""
        spec, inputs, device = self.assumptions.spec, self.inputs, self.inputs["input_ids"].device
        is_void, refusal = not self.assumptions.hold(spec.head), self.refusal
        if find_language_model(self.model) is not None:
            refusal = refusal or info.training_obstacle(self.model)
        refusal = refusal or self._refusal()
        refuse_together(self.model, "" if is_void else refusal)
        has_head = releases.has(releases.FUSED_HEAD if is_accelerator(device) else releases.FUSED_HEAD_ON_CPU)
        head = (
            TrainersHead(_with_trls_head, self.request.temperature) if checks_trls_head and has_head else None
        )
        plan = planner.plan_for(self.model, device, _balances(inputs), head)
        if self.assumptions.hold(spec.packing):
            return plan
        return replace(plan, tier="rows", reason=SEEN, trims_columns=False)

    def _refusal(self) -> str | None:
        """What the call itself rules out, whatever the model."""
        unknown = (
            set(self.inputs) - _HANDLED - MEDIA_INPUTS - (_FOR_FUSED_HEAD if self.scored is None else set())
        )
        return self.refusal or (f"the model is called with {', '.join(sorted(unknown))}" if unknown else None)

    def score(self, job: Job, foresight: Foresight | None = None) -> Scores:
        """With `foresight`, the pass may be shared with the coming micro-batches."""
        if scores := joining.score(self.assumptions, job, foresight):
            return scores
        return foresight.score(job, ()) if foresight and foresight.score else job.score()

    def stock(self) -> object:
        """The model's own output."""
        call = functools.partial(
            self.model, **self.inputs, **({"fused_lm_head": True} if self.scored is None else {})
        )
        return steps.stock_pass(self.assumptions.trainer, call)

    def answer(self, job: Job, scores: Scores) -> object:
        """The scores, in the form of the model's output."""
        self.record(job, scores)
        if self.scored is None:
            wanted = {"log_probs", *self.request.extras}
            return SimpleNamespace(aux_loss=scores.aux_loss, **{name: scores[name] for name in wanted})
        following = self.inputs["input_ids"].roll(-1, dims=1)
        targets = following.new_zeros(len(scores.values["log_probs"]))
        targets[scores.slots[:, -following.shape[1] :]] = following
        slots = scores.slots[:, -int(self.inputs.get("logits_to_keep", 0)) :]
        lazy = LazyLogits(scores, slots, targets, self.request.temperature, self.real_logits())
        return SimpleNamespace(logits=lazy, aux_loss=scores.aux_loss)

    def record(self, job: Job, scores: Scores) -> None:
        """Count the call for the report, and say why it was not packed."""
        count(self.patch, self.model, job.plan, scores.tier, job.batch.stock_size, scores.tokens)
        if scores.no_grad_rows:
            notices.count(self.patch, "rows without a backward pass", scores.no_grad_rows)
        if scores.tier != "packed" and not (self.is_announced or scores.reason == SEEN):
            notices.fallback(self.patch, f"tier: rows (padded, with the tiled head), because {scores.reason}")
        elif scores.tier == "packed" and scores.reason:
            notices.note(self.patch, f"attention runs on padded rows, because {scores.reason}")
        refuse_second_derivatives(self.patch, scores.values["log_probs"])

    def real_logits(self) -> Callable[[str], Tensor]:
        """They may be asked for after TRL has left the block that switched its adapter and gradients off."""
        model = without_ddp(self.model)
        adapters, gradients = adapter_snapshot(model), torch.is_grad_enabled()
        computed: list[Tensor] = []

        def real(operation: str) -> Tensor:
            if not computed:
                notices.count(self.patch, "full logits")
                notices.fallback(self.patch, f"the full logits are computed after all, for {operation}")
                with overriding_all(adapters), torch.set_grad_enabled(gradients):
                    output = steps.stock_pass(self.assumptions.trainer, lambda: model(**self.inputs))
                computed.append(output.logits)
            return computed[0]

        return real


def count(patch: str, model: nn.Module, plan: Plan, tier: str, padded: int, computed: int) -> None:
    """Record a call that was not stock's, with its tokens."""
    notices.count(patch, tier)
    notices.count(patch, "padded tokens", padded)
    notices.count(patch, "computed tokens", computed)
    if tier == "packed":
        notices.note(patch, "tier: packed")
    if plan.info.has_dropout and model.training:
        notices.note(patch, "dropout is on, so the random draws may differ from stock's")


def stock(patch: str, reason: str) -> None:
    """Record a call that is stock's, and say why unless the reason is empty."""
    notices.count(patch, "stock")
    if reason:
        notices.fallback(patch, f"tier: stock, because {reason}")


def on_any_rank(model: nn.Module, flag: bool) -> bool:
    """A sharded model's ranks must make the same passes. Any other's may each go its own way."""
    if not distributed.is_initialized():
        return flag
    key = distributed.is_sharded, torch.is_grad_enabled()
    is_sharded = structure.of(model).derived(key, lambda: distributed.is_sharded(model))
    return distributed.any_rank(flag) if is_sharded else flag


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


def media(inputs: Inputs) -> dict[str, Tensor]:
    """The images and token types among a model's arguments."""
    return {name: value for name, value in inputs.items() if name in MEDIA_INPUTS and value is not None}


def odd_mask(inputs: Mapping[str, Tensor]) -> str | None:
    """A collator of the user's may give any mask that the model takes, such as a square one for each row."""
    if getattr(inputs["attention_mask"], "shape", None) != inputs["input_ids"].shape:
        return "the attention mask does not have the shape of the tokens"
    return None


def named(args: tuple[object, ...], kwargs: Inputs) -> Inputs:
    """A model's arguments by name. TRL passes at most `input_ids` by position."""
    return dict(zip(["input_ids"], args, strict=bool(args))) | kwargs


def _balances(inputs: Inputs) -> bool:
    return bool(inputs.get("output_router_logits"))


def _with_trls_head(model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor | None]:
    output = model(
        input_ids=batch.input_ids,
        attention_mask=batch.attention_mask,
        labels=batch.input_ids.masked_fill(~batch.scored, -100),
        fused_lm_head=True,
        **({"output_router_logits": True} if batch.aux_loss else {}),
    )
    return output.log_probs, output.aux_loss if batch.aux_loss else None
