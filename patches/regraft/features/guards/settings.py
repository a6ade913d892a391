"""Settings with which stock TRL wastes a run, or a patched run is not stock's. These only warn."""

from collections.abc import Iterator
from typing import cast

import datasets
from torch import nn

from regraft.core import notices, outcomes
from regraft.engine.model import info
from regraft.trainers import TrainerSpec
from regraft.upstream.trainers import DPOTrainer, OnlineTrainer, Trainer

PATCH = "guards-settings"
_MOST_ROWS = 10_000  # evenly spread over the data, which may be larger than memory


def warn(trainer: Trainer, spec: TrainerSpec) -> None:
    if outcomes.is_refused(spec.name):  # what is read below may then be gone
        return
    samples = spec.samples and not cast(OnlineTrainer, trainer).args.use_vllm
    found: list[str] = []
    if spec.name == "dpo":
        found += _cut_completions(cast(DPOTrainer, trainer))
    if outcomes.is_applied(spec.name):
        found += _dropout(trainer, samples)
    for text in found:
        notices.warn(PATCH, text)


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
        if not info.drops_out(module):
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
