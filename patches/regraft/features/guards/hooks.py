"""Where the trainers meet the guards."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from torch import Tensor, nn
from transformers import ProcessorMixin
from transformers.trainer_utils import get_last_checkpoint

from regraft.features import kinds
from regraft.features.bookkeeping import never_fatal
from regraft.features.guards import checkpoints, misplaced, replies, rollouts, settings
from regraft.features.guards.misplaced import explain_keywords as explain_keywords
from regraft.features.guards.misplaced import refuse_unread as refuse_unread
from regraft.features.guards.rollouts import Rows
from regraft.upstream.configs import Args
from regraft.upstream.trainers import GRPOTrainer, Trainer

_LINEAGE = "_regraft_lineage"  # on the trainer, so that it outlasts `unpatch()`


@never_fatal(checkpoints.PATCH, "note where an adapter came from")
def note_adapter(
    model: nn.Module, source: str | Path | None, name: str | None, keywords: dict[str, str] | None
) -> None:
    if source is not None:
        subfolder, revision = ((keywords or {}).get(key) for key in ("subfolder", "revision"))
        folder = checkpoints.on_disk(str(source), "adapter_config.json", subfolder or "", revision)
        checkpoints.origins.setdefault(model, checkpoints.Origin()).adapters[name or "default"] = folder


def refuse_controls(trainer: Trainer, args: Args | None) -> None:
    """These configs take no control as a keyword, but one can still be assigned."""
    if (spec := kinds.of_trainer(trainer)) and spec.name != "grpo":
        misplaced.refuse_assigned(args, spec)


@never_fatal(settings.PATCH, "check the settings")
def warn_of_settings(trainer: Trainer) -> None:
    if (spec := kinds.of_trainer(trainer)) and trainer.accelerator.is_main_process:
        settings.warn(trainer, spec)


@never_fatal(checkpoints.PATCH, "identify the base model")
def identify(trainer: Trainer, model: nn.Module) -> None:
    if not kinds.of_trainer(trainer) or not hasattr(model, "config"):
        return
    lineage = vars(trainer)[_LINEAGE] = checkpoints.lineage_of(model)
    adapters = checkpoints.origins[model].adapters
    for name, folder in adapters.items():
        if name in getattr(model, "peft_config", ()):
            checkpoints.check(folder, lineage, "start from")
    # Training and merging change the model, so this cannot be judged again by a later trainer.
    adapters.clear()


@never_fatal(checkpoints.PATCH, "compare the checkpoint with the base model")
def before_training(trainer: Trainer, checkpoint: str | bool | None) -> None:
    if not checkpoint or not (lineage := vars(trainer).get(_LINEAGE)):
        return
    if checkpoint is True:
        folder = trainer.args.output_dir
        checkpoint = get_last_checkpoint(folder) if os.path.isdir(folder) else None
    if checkpoint:
        checkpoints.check(Path(checkpoint), lineage, "resume from")


@never_fatal(checkpoints.PATCH, f"write {checkpoints.MARKER}")
def mark(trainer: Trainer, folder: str | None) -> None:
    if (lineage := vars(trainer).get(_LINEAGE)) and trainer.args.should_save:
        checkpoints.write_marker(Path(folder or trainer.args.output_dir), lineage)


def tool_reply(trainer: GRPOTrainer, name: str, result: object, *, takes_blocks: bool) -> object:
    with never_fatal(replies.PATCH, "look into a tool's reply"):
        if not replies.is_plain(result):
            return replies.carried(result, f"The tool {name}", _obstacle_to_images(trainer, takes_blocks))
    return result if takes_blocks and isinstance(result, list) else str(result)


def observation(trainer: GRPOTrainer, value: object, *, takes_blocks: bool) -> object:
    with never_fatal(replies.PATCH, "look into an environment's reply"):
        value = replies.carried(value, "The environment's reset", _obstacle_to_images(trainer, takes_blocks))
    replies.refuse_incomplete(value)
    return value


@never_fatal(replies.PATCH, "check the tools' replies")
def refuse_unread_blocks(
    trainer: GRPOTrainer,
    rows: list[int],
    overlong: list[bool],
    next_ids: Rows,
    prompts: Rows,
    completions: Sequence[Sequence[Mapping[str, object]]],
) -> None:
    limit = trainer.max_completion_length
    for row, is_over, ids in zip(rows, overlong, next_ids, strict=True):
        goes_on = not is_over and (limit is None or len(ids) - len(prompts[row]) < limit)
        if goes_on:
            for message in completions[row]:
                replies.refuse_incomplete(message.get("content"))


@never_fatal(rollouts.PATCH, "check the next turn")
def check_next_turn(
    trainer: GRPOTrainer, rows: list[int], next_ids: Rows, prompts: Rows, completions: Rows
) -> None:
    for row, ids in zip(rows, next_ids, strict=True):
        rollouts.check_extension(row, [*prompts[row], *completions[row]], ids, trainer.processing_class)


@never_fatal(rollouts.PATCH, "check a rollout")
def check_rollout(
    trainer: GRPOTrainer,
    count: int,
    prompts: Rows,
    completions: Rows,
    logprobs: Sequence[Sequence[float]] | None,
    mask: Rows | None = None,
) -> None:
    has_tools = getattr(trainer, "tools", None)
    source, mask_name = ("The tool loop", "tool_mask") if has_tools else ("rollout_func", "env_mask")
    if has_tools or trainer.rollout_func is not None:
        rollouts.check_alignment(source, count, prompts, completions, logprobs=logprobs, **{mask_name: mask})


@never_fatal(rollouts.PATCH, "count image placeholders")
def check_images(
    trainer: GRPOTrainer,
    ids: Tensor,
    prompt_length: int,
    images: Sequence[Sequence[object] | None] | None,
    inputs: Mapping[str, Tensor],
) -> None:
    processor, config = trainer.processing_class, trainer.model.config
    token = getattr(config, "image_token_id", None) or getattr(config, "image_token_index", None)
    if token is None or not isinstance(processor, ProcessorMixin):
        return
    counts = [len(row or ()) for row in images or [()] * len(ids)]
    # In a batch without images, a placeholder that the model samples is a token like any other.
    placeholders = (ids if any(counts) else ids[:, :prompt_length]).eq(token).sum(1).tolist()
    merged = getattr(getattr(processor, "image_processor", None), "merge_size", None)
    rollouts.check_placeholders(
        placeholders, counts, inputs.get("image_grid_thw") if merged else None, (merged or 1) ** 2
    )


def _obstacle_to_images(trainer: GRPOTrainer, takes_blocks: bool) -> str | None:
    if not takes_blocks:
        return "TRL passes on images from 1.1.0, and this release is older"
    return None if isinstance(trainer.processing_class, ProcessorMixin) else "this model reads only text"
