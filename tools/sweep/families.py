"""Each model family of the installed transformers that predicts the next token, small and random."""

import copy
from collections.abc import Callable

import torch
import transformers
from torch import nn
from transformers.models.auto import modeling_auto

from regraft.engine.device import is_emulated
from regraft.trials import Case, gpu
from tools.sweep.shrinking import VOCABULARY, Config, small_configs

# Of a family that is in several, the last counts: the whole model, with its encoders.
_MAPPINGS = ("CAUSAL_LM", "MULTIMODAL_LM", "IMAGE_TEXT_TO_TEXT")
_MOST_WEIGHTS = 20_000_000
_ENOUGH_TO_REPLAY = 18  # tokens; a run's first generation captures only if eight steps follow its ninth


def _classes() -> dict[str, str]:
    tables = (getattr(modeling_auto, f"MODEL_FOR_{kind}_MAPPING_NAMES", {}) for kind in _MAPPINGS)
    return {family: name for table in tables for family, name in table.items()}


def names() -> list[str]:
    return sorted(_classes())


def cases(family: str) -> Callable[[str, int], Case]:
    """A function from a trainer and a seed to a case with a model of its own. Raises if there is no model.

    The trainers take turns, by the seed, at a model whose limits of length are short and one that keeps them.
    """
    models = {True: small_model(family, short_limits=True)}
    has_limits = str(next(small_configs(family, True))) != str(next(small_configs(family, False)))
    models[False] = small_model(family, short_limits=False) if has_limits else models[True]

    def case(trainer: str, seed: int) -> Case:
        base = Case(trainer, family, vocabulary=VOCABULARY, lora=False, seed=seed, steps=1)
        model = models[base.spec.samples == bool(seed % 2)]
        arguments = {"model": copy.deepcopy(model)}
        if base.spec.has_reference and not base.spec.samples:  # a copy would make every log-ratio zero
            arguments["ref_model"] = _disturbed(copy.deepcopy(model), lambda weight: True, 0.01)
        if base.spec.has_teacher:
            arguments["teacher_model"] = _disturbed(copy.deepcopy(model), lambda weight: True, 0.01)
        options = {"gradient_checkpointing": model.supports_gradient_checkpointing}
        has_graphs = base.spec.samples and (gpu.is_present() or is_emulated(torch.device("cpu")))
        completion = 1, _ENOUGH_TO_REPLAY if has_graphs else 8
        sizes = {"batch": 8, "accumulation": 1, "prompt": (2, 20), "completion": completion}
        return base.but(**sizes, options=options, arguments=arguments)

    return case


def small_model(family: str, short_limits: bool) -> transformers.PreTrainedModel:
    """The first way to make it small that gives a model which runs. Raises the first error if none does."""
    errors = []
    for config in small_configs(family, short_limits):
        try:
            if isinstance(config, Exception):
                raise config
            return _working(getattr(transformers, _classes()[family]), config)
        except Exception as error:
            errors.append(error)
    raise errors[0]


def _working(kind: type[transformers.PreTrainedModel], config: Config) -> transformers.PreTrainedModel:
    with torch.device("meta"):
        weights = kind._from_config(copy.deepcopy(config)).num_parameters()
    if weights > _MOST_WEIGHTS:
        raise ValueError(f"it still has {weights:,} weights")
    torch.manual_seed(0)
    model = kind._from_config(config).float().eval()
    # A norm of all ones, or a gate of zeros, would hide a fault that a trained model shows.
    _disturbed(model, lambda weight: weight.numel() > 0 and weight.min() == weight.max(), 0.1)
    with torch.no_grad():  # on a copy, since some models change at their first call
        tokens = torch.arange(2, 18)[None]
        copy.deepcopy(model)(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False)
    return model


@torch.no_grad()
def _disturbed(model: nn.Module, chosen: Callable[[torch.Tensor], bool], spread: float) -> nn.Module:
    noise = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        if weight.is_floating_point() and chosen(weight):
            weight += spread * torch.randn(weight.shape, generator=noise)
    return model
