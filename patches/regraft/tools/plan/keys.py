"""Sort a config file's keys: used, of no weight for memory, or named as not counted."""

import contextlib
import difflib
import json
import re
from collections.abc import Mapping
from typing import Any

from regraft.tools.plan import settings

# Any key that is neither used nor listed here is named to the user.
_WEIGHTLESS = re.compile(
    r"""(logging|log|save|hub|push_to_hub|dataset|dataloader|warmup|lr_scheduler|adam|wandb|report)(_.*)?
    |model_name_or_path|datasets|output_dir|overwrite_output_dir|run_name|project|disable_tqdm|(data_)?seed
    |learning_rate|weight_decay|max_grad_norm|max_steps|num_train_epochs|resume_from_checkpoint|tf32
    |lora_(alpha|task_type)|use_rslora|bnb_4bit_(quant_type|quant_storage)|trust_remote_code
    |temperature|top_[kp]|min_p|repetition_penalty|epsilon(_high)?|delta|scale_rewards|reward_weights
    |mask_truncated_completions|num_completions_to_print|num_iterations|importance_sampling_level
    |label_smoothing|(un)?desirable_weight|truncation_mode|remove_unused_columns|shuffle_dataset
    |(eos|pad)_token|chat_template_.*|(gradient|activation)_checkpointing_kwargs|vllm_server_.*
    |decoupled_rewards|advantage_clip|skip_zero_advantage|defer_rerolling|dynamic_sampling|tis_threshold
    |off_policy_mask_threshold|reward_funcs""",
    re.VERBOSE,
)
_REASONS = {
    r"fsdp.*|deepspeed|accelerate_config": "the estimate is for one device that holds the whole model",
    r"num_processes|nproc_per_node": "DDP adds a copy of the gradients to each device",
    r"reward_model_name_or_path": "the reward model's weights would come on top",
    r"(do_)?eval.*|per_device_eval_batch_size": "evaluation is not estimated",
    r"attn_implementation": "eager attention's scores would come on top",
    r"use_liger_.*": "Liger's kernels keep other tensors",
    r"async_grpo_prefetch|ref_model_ema_alpha": "its copy of the trained weights would come on top",
    r"activation_offloading|.*_checkpointing_kwargs": "offloaded or skipped checkpoints are not modelled",
}


def sort(stored: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """The settings, and the reason for each other key that may bear on memory."""
    used, ignored = {}, {}
    for shown, name, value in _flattened(stored):
        if name in settings.NAMES:
            if value is not None or name in settings.LIMITS:
                used[name] = settings.from_text(name, value)
        elif not _is_weightless(name, value):
            reasons = (reason for pattern, reason in _REASONS.items() if re.fullmatch(pattern, name))
            ignored[shown] = next(reasons, None) or _unknown(name)
    if "teacher_model_name_or_path" in used and used.get("dtype") != stored.get("dtype"):
        used.setdefault("teacher_dtype", stored.get("dtype") or "float32")  # not `model_init_kwargs.dtype`
    return used, ignored


def _unknown(name: str) -> str:
    near = difflib.get_close_matches(name.lower(), settings.NAMES, 1, 0.85)
    return "the estimate does not model it" + "".join(f" (did you mean {known}?)" for known in near)


def _flattened(stored: Mapping[str, Any]) -> list[tuple[str, str, Any]]:
    """Each key as the user knows it, its setting and its value. As in TRL, `model_init_kwargs` wins."""
    aliases = {"torch_dtype": "dtype", "revision": "model_revision", "grpo_fp16": "fp16"}
    inner = stored.get("model_init_kwargs")
    if isinstance(inner, str):
        with contextlib.suppress(ValueError):
            inner = json.loads(inner)
    entries = [(key, key, value) for key, value in stored.items()]
    if isinstance(inner, dict):
        entries = [entry for entry in entries if entry[0] != "model_init_kwargs"]
        entries += [(f"model_init_kwargs.{key}", str(key), value) for key, value in inner.items()]
    return [(shown, aliases.get(name, name), value) for shown, name, value in entries]


def _is_weightless(name: str, value: Any) -> bool:
    if value in (None, False, "no", "", [], {}):
        return True
    if name == "attn_implementation":
        return value != "eager"
    if name.endswith("_checkpointing_kwargs") and isinstance(value, dict):
        return value.keys() <= {"use_reentrant"}
    return bool(_WEIGHTLESS.fullmatch(name))
