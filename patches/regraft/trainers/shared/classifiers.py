"""Answer a call of a sequence classifier, from a packed pass or else from the model itself."""

import types
from collections.abc import Callable, Mapping
from typing import cast

from torch import Tensor, nn
from transformers.modeling_outputs import SequenceClassifierOutputWithPast

from regraft.core import authors
from regraft.engine.kernels.logprobs import Request
from regraft.engine.model import info
from regraft.engine.model.protocols import Output
from regraft.engine.model.wrappers import find_language_model, unwrap
from regraft.engine.probe import live, planner
from regraft.engine.probe.readings import ClassifierReader
from regraft.engine.scoring import classifier, scorer
from regraft.engine.scoring.job import Job
from regraft.engine.scoring.plan import Plan
from regraft.trainers.shared import calls, joining
from regraft.trainers.shared.assumptions import Assumptions
from regraft.trainers.spec import Optimization

_NEEDED = {"input_ids", "attention_mask"}
_TABLES = "input_ids", "attention_mask", "attention_mask"
_FORESIGHT = joining.Foresight(joining.from_tables(lambda inputs: list(map(inputs.get, _TABLES))))


def packed(
    assumptions: Assumptions, optimization: Optimization, model: nn.Module, inputs: Mapping[str, Tensor]
) -> Output:
    """The output of `model(**inputs)`. Raises Unsupported: with no reason if the user has been told it."""

    def job_with(plan: Plan) -> Job:
        batch = classifier.PooledBatch.of(unwrap(model), inputs["input_ids"], inputs["attention_mask"])
        return Job(model, plan, batch, Request())

    is_plain = set(inputs) - {"use_cache"} == _NEEDED
    job = joining.foreseen(assumptions, job_with) if is_plain else None
    _, plan, batch, _ = job = job or _prepare(assumptions, optimization, model, inputs, job_with)
    if scores := joining.score(assumptions, job, _FORESIGHT):
        output, tokens = (
            SequenceClassifierOutputWithPast(logits=scores.values["logits"][scores.slots[:, 0]]),
            scores.tokens,
        )
    else:
        output, tokens = classifier.classify(model, plan, cast(classifier.PooledBatch, batch))
    calls.count(optimization.patch, model, plan, "packed", batch.stock_size, tokens)
    calls.refuse_second_derivatives(optimization.patch, output.logits)
    return output


def _prepare(
    assumptions: Assumptions,
    optimization: Optimization,
    model: nn.Module,
    inputs: Mapping[str, Tensor],
    job_with: Callable[[Plan], Job],
) -> Job:
    is_void = not assumptions.hold(optimization)
    if not is_void and (reader := _unknown_reader(model)):
        assumptions.announce(f"{reader}, which may read any token of a text", [optimization])
        is_void = True
    calls.refuse_together(model, "" if is_void else _refusal(model, inputs))
    job = job_with(planner.plan_for(model, inputs["input_ids"].device, reader=ClassifierReader))
    calls.refuse_together(model, scorer.obstacle(job.plan, job.batch))
    return job._replace(plan=live.check(model, job.plan, job.batch, assumptions.run))


def _unknown_reader(model: nn.Module) -> str | None:
    """Code around the backbone is shown one token a row, and no tiny batch can tell which it looks for."""
    if (language_model := find_language_model(model)) is None:
        return None
    for module in model.modules():
        forward = types.MethodType(type(module).forward, module)
        is_remote = authors.home(forward).startswith("transformers_modules.")
        if authors.is_users(forward) or (is_remote and not authors.is_harmless(forward)):
            return authors.name(forward)
        if module is language_model:
            break
    return None


def _refusal(model: nn.Module, inputs: Mapping[str, Tensor]) -> str | None:
    language_model = find_language_model(model)
    if language_model is None:
        return "the model is not a transformers model"
    if unknown := set(inputs) - _NEEDED - {"use_cache"}:
        return f"the model is called with {', '.join(sorted(unknown))}"
    if missing := _NEEDED - set(inputs):
        return f"the model is called without {', '.join(sorted(missing))}"
    if language_model.config.output_hidden_states or language_model.config.output_attentions:
        return "its config asks for every layer's outputs"
    return calls.odd_mask(inputs) or info.training_obstacle(model)
