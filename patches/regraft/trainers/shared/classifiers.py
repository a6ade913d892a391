"""Answer a call of a sequence classifier, from a packed pass or else from the model itself."""

import types
from collections.abc import Mapping

from torch import Tensor, nn

from regraft.core import authors
from regraft.engine.model import info
from regraft.engine.model.protocols import Output
from regraft.engine.model.wrappers import find_language_model, unwrap
from regraft.engine.probe import live, planner
from regraft.engine.probe.readings import ClassifierReader
from regraft.engine.scoring import classifier, scorer
from regraft.trainers.shared import calls
from regraft.trainers.shared.assumptions import Assumptions
from regraft.trainers.spec import Optimization

_NEEDED = {"input_ids", "attention_mask"}


def packed(
    assumptions: Assumptions, optimization: Optimization, model: nn.Module, inputs: Mapping[str, Tensor]
) -> Output:
    """The output of `model(**inputs)`. Raises Unsupported: with no reason if the user has been told it."""
    is_void = not assumptions.hold(optimization)
    if not is_void and (reader := _unknown_reader(model)):
        assumptions.announce(f"{reader}, which may read any token of a text", [optimization])
        is_void = True
    calls.refuse_together(model, "" if is_void else _refusal(model, inputs))
    ids = inputs["input_ids"]
    plan = planner.plan_for(model, ids.device, reader=ClassifierReader)
    batch = classifier.PooledBatch.of(unwrap(model), ids, inputs["attention_mask"])
    calls.refuse_together(model, scorer.obstacle(plan, batch))
    plan = live.check(model, plan, batch, assumptions.run)
    output, tokens = classifier.classify(model, plan, batch)
    calls.count(optimization.patch, model, plan, "packed", ids.numel(), tokens)
    calls.refuse_second_derivatives(optimization.patch, output.logits)
    return output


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
