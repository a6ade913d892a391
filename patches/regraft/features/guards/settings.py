"""Settings with which stock TRL wastes a run, or a patched run is not stock's. These only warn."""

from collections.abc import Iterator
from typing import Any, cast

import datasets
from torch import nn

from regraft.core import notices, outcomes
from regraft.engine import models, traits
from regraft.trainers import TrainerSpec
from regraft.upstream import releases
from regraft.upstream.trainers import DPOTrainer, OnlineTrainer, Trainer

PATCH = "guards-settings"
_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_MOST_ROWS = 10_000  # evenly spread over the data, which may be larger than memory


def warn(trainer: Trainer, spec: TrainerSpec) -> None:
    language_model = models.language_model(trainer.model)
    if language_model is None or outcomes.is_refused(spec.name):  # what is read below may then be gone
        return
    sampler = cast(OnlineTrainer, trainer)
    samples = spec.samples and not sampler.args.use_vllm
    found = [*_replaced_sampling(sampler, language_model)] if samples else []
    if spec.name == "dpo":
        found += _cut_completions(cast(DPOTrainer, trainer))
    if outcomes.is_applied(spec.name):
        found += _dropout(trainer, samples)
    for text in found:
        notices.warn(PATCH, text)


def _replaced_sampling(trainer: OnlineTrainer, language_model: Any) -> Iterator[str]:
    asked = trainer.generation_config
    if releases.has(releases.OVERRIDES_SAVED_SAMPLING) or not language_model.can_generate():
        return
    # transformers' own merge, whose rules differ by release and by the one that saved the model.
    used, saved = language_model._prepare_generation_config(asked)[0], language_model.generation_config
    for name in _SAMPLING:
        wanted, got = getattr(asked, name), getattr(used, name)
        if wanted != got == getattr(saved, name):
            yield (
                f"rollouts are sampled with {name}={got!r} from the model's generation config, not with "
                f"the trainer's {wanted!r}, as in stock TRL {releases.installed()}. Set "
                f"model.generation_config.{name} = {wanted!r} before training, or use TRL 0.26.2 or later"
            )


def _cut_completions(trainer: DPOTrainer) -> Iterator[str]:
    data, limit = trainer.train_dataset, trainer.args.max_length
    if not isinstance(data, datasets.Dataset) or not limit or trainer.args.truncation_mode != "keep_start":
        return
    remedy = f"Raise max_length above {limit}, set it to None, or shorten the prompts"
    if not len(data):
        yield f"no training row is left. TRL drops each whose prompt fills max_length. {remedy}"
        return
    for column in {"prompt_ids", "prompt_input_ids"} & set(data.column_names):
        prompts = data.with_format("arrow", [column])[:: -(-len(data) // _MOST_ROWS)][column]
        lengths = prompts.combine_chunks().value_lengths().to_numpy()
        share = (lengths >= limit).mean()
        if share == 1:
            yield f"max_length={limit} cuts off every completion, so nothing will be learnt. {remedy}"
        elif share >= 0.1:
            yield f"max_length={limit} cuts off both completions of {share:.0%} of the pairs. {remedy}"


def _dropout(trainer: Trainer, samples: bool) -> Iterator[str]:
    remedies: dict[str, None] = {}
    for path, module in trainer.model.named_modules():
        if not traits.drops_out(module):
            continue
        if "lora_dropout" in path:
            remedies["lora_dropout=0"] = None
        elif isinstance(module, nn.Dropout) and "disable_dropout" in vars(trainer.args):
            remedies["disable_dropout=True"] = None
        else:
            remedies["the dropout rates in the model's config to 0"] = None
    if remedies:
        effect = "samples other completions" if samples else "drops other values"
        yield (
            f"dropout is on, so this run {effect} than stock's with the same seed. "
            f"For the same run, set {' and '.join(remedies)}"
        )
