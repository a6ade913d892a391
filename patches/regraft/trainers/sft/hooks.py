"""SFT's model calls."""

import types
from collections.abc import Callable

from torch import Tensor, nn

from regraft.core import authors, notices
from regraft.engine.errors import Unsupported
from regraft.engine.kernels.logprobs import Request
from regraft.engine.model.wrappers import find_language_model
from regraft.trainers.sft import SPEC, optimizations
from regraft.trainers.sft.batches import IGNORED, Scoring
from regraft.trainers.sft.proxy import ModelProxy
from regraft.trainers.shared import calls, steps
from regraft.trainers.shared.assumptions import Assumptions
from regraft.upstream import losses, releases
from regraft.upstream.trainers import Inputs, SFTTrainer

_READ = frozenset({"entropy", "is_top1"})


def fused(trainer: SFTTrainer, model: nn.Module, /, **inputs: Tensor) -> object:
    """In place of `model(**inputs, fused_lm_head=True)`."""
    scored = None
    if _may_score(model, _refusal(trainer, inputs)):
        rest = {name: value for name, value in inputs.items() if name != "labels"}
        # TRL's head is tiled too, so ours may exceed it only by what packing frees.
        request = Request(extras=_READ, spare_bytes=0)
        scored = Scoring(Assumptions(SPEC, trainer, model), model, rest, inputs["labels"], request).run()
    if scored is None:
        return steps.stock_pass(trainer, lambda: model(**inputs, fused_lm_head=True))
    return types.SimpleNamespace(
        label_mask=inputs["labels"][:, 1:] != IGNORED,
        aux_loss=scored.scores.aux_loss,
        **{name: scored.tables[name][:, :-1] for name in ("log_probs", *_READ)},
    )


def inherited_loss(
    trainer: SFTTrainer,
    compute: Callable[..., object],
    model: nn.Module,
    inputs: Inputs,
    return_outputs: bool,
    loss_only: bool | None,
    /,
    **options: object,
) -> object:
    """In place of transformers' `compute_loss`. `loss_only` is set by the evaluation step."""
    assumptions = Assumptions(SPEC, trainer, model)
    refusal = _refusal(trainer, inputs)
    if refusal is None:
        refusal = _users_loss(model, compute)
    if refusal is None and return_outputs:
        if not loss_only:
            refusal = "the logits themselves are asked for, by return_outputs or compute_metrics"
        elif not assumptions.hold(optimizations.EVALUATION):
            refusal = ""
    if not _may_score(model, refusal):
        return steps.stock_pass(trainer, lambda: compute(model, inputs, **options))
    proxy = ModelProxy(assumptions, model, inputs["labels"], trainer.args.loss_type == "chunked_nll")
    return compute(proxy, inputs, **options)


def _may_score(model: nn.Module, refusal: str | None) -> bool:
    try:
        calls.refuse_together(model, refusal)
    except Unsupported as reason:
        calls.stock(SPEC.name, str(reason))
        return False
    return True


def _refusal(trainer: SFTTrainer, inputs: Inputs) -> str | None:
    """Empty if the user has been told."""
    function = trainer.compute_loss_func
    if function is not None and authors.name(function) != losses.SFT_DFT:
        return _takes_logits(function, "the compute_loss_func")
    if trainer.label_smoother is not None and function is None and trainer.args.loss_type != "dft":
        return "label smoothing takes the full logits. Set label_smoothing_factor=0"
    if switch := releases.liger_switch(trainer.args):
        return f"{switch} sends the loss down Liger's own chunked path. Set {switch}=False"
    if missing := {"input_ids", "labels"} - set(inputs):
        return f"the batch has no {', '.join(sorted(missing))}"
    if "shift_labels" in inputs:
        return "the sequences are split between ranks"
    return losses.unknown(trainer.args.loss_type, losses.SFT)


def _users_loss(model: nn.Module, compute: Callable[..., object]) -> str | None:
    """A tiny batch cannot show that such code treats every token alike."""
    language_model = find_language_model(model)
    if language_model is None:
        return "the model is not a transformers model"
    places = (
        (compute, "the inherited compute_loss"),
        (types.MethodType(type(language_model).forward, language_model), "the model's forward"),
        (language_model.loss_function, "the model's loss_function"),
    )
    return next((_takes_logits(code, role) for code, role in places if authors.is_users(code)), None)


def _takes_logits(code: object, role: str) -> str:
    notices.warn(SPEC.name, f"tier: stock, because {authors.name(code)}, {role}, takes the full logits")
    return ""
