"""Values to try for each option of the configs. An option that is in neither table fails a test."""

import inspect
import re
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Variant:
    value: object
    beside: dict = field(default_factory=dict)  # options without which this one does nothing
    full: bool = False  # without LoRA
    tier: str | dict = "packed"  # or one for each window of releases
    refusal: str | None = None  # a pattern for what stock raises, where it rejects this value


def tried(*values, full=False, tier="packed", refusal=None, **beside):
    return [Variant(value, beside, full, tier, refusal) for value in values]


OFF_POLICY = {"num_iterations": 2, "learning_rate": 0.2}  # so that ratios leave 1 and are clipped
SYNCED = {"sync_ref_model": True, "ref_model_sync_steps": 1, "beta": 0.2, "full": True}
ADAPTIVE = {"use_adaptive_entropy": True, "entropy_coef": 0.1, "entropy_target": 9.0}
LIGER = {"tier": {"<1.15": "stock", ">=1.15": "packed"}, "refusal": r"ImportError: .*[Ll]iger"}
LOSS_TIERS = {"luspo": {"<1.10": "stock", ">=1.10": "packed"}}

COMMON = {
    "disable_dropout": tried(True, False),
    "pad_to_multiple_of": tried(16),
    "router_aux_loss_coef": tried(0.5, full=True),
    "sync_ref_model": tried(True, ref_model_sync_steps=1, beta=0.2, full=True),
    "ref_model_sync_steps": tried(2, sync_ref_model=True, beta=0.2, max_steps=3, full=True),
    "ref_model_mixup_alpha": tried(0.2, **SYNCED),
    "max_prompt_length": tried(8),
    "max_completion_length": tried(5),
    "use_liger_kernel": tried(True, **LIGER),
    "use_liger_loss": tried(True, **LIGER),
    "label_smoothing_factor": tried(0.1),
    "average_tokens_across_devices": tried(False),
    "neftune_noise_alpha": tried(5.0, tier="stock"),
}

GRPO = {
    "beta": tried(0.2) + tried(0.3, full=True),
    "cache_implementation": tried("static"),
    "cast_lm_head_to_fp32": tried(True, full=True),
    "chat_template_kwargs": tried({"enable_thinking": False}),
    "delta": tried(1.1, **OFF_POLICY),
    "entropy_coef": tried(0.1),
    "entropy_coef_delta": tried(0.05, **ADAPTIVE),
    "entropy_coef_max": tried(0.102, **ADAPTIVE),
    "entropy_coef_min": tried(0.098, **ADAPTIVE | {"entropy_target": 0.1}),
    "entropy_target": tried(8.0, use_adaptive_entropy=True),
    "use_adaptive_entropy": tried(True, entropy_coef=0.1, entropy_target=9.0),
    "epsilon": tried(0.02, **OFF_POLICY),
    "epsilon_high": tried(0.02, **OFF_POLICY),
    "generation_batch_size": tried(16),
    "generation_kwargs": tried({"suppress_tokens": [9, 10]}, {"min_new_tokens": 4}),
    "importance_sampling_level": tried("token", "sequence", **OFF_POLICY),
    "log_completions": tried(True),
    "mask_truncated_completions": tried(True),
    "min_p": tried(0.2),
    "multi_objective_aggregation": tried("normalize_then_sum"),
    "num_generations": tried(2, 8),
    "num_generations_eval": tried(2, eval_strategy="steps", eval_steps=1),
    "num_iterations": tried(2, 3, max_steps=4),
    "off_policy_mask_threshold": tried(0.001, **OFF_POLICY),
    "repetition_penalty": tried(1.5),
    "reward_weights": tried([0.3, 2.0]),
    "sapo_temperature_neg": tried(3.0, loss_type="sapo", **OFF_POLICY),
    "sapo_temperature_pos": tried(3.0, loss_type="sapo", **OFF_POLICY),
    "scale_rewards": tried("batch", "none"),
    "shuffle_dataset": tried(False),
    "steps_per_generation": tried(1, 4) + tried(3, num_iterations=2, max_steps=4),
    "temperature": tried(0.6, beta=0.2, **OFF_POLICY),
    "top_entropy_quantile": tried(0.4),
    "top_k": tried(20),
    "top_p": tried(0.7),
    "use_bias_correction_kl": tried(True, False, beta=0.2, **OFF_POLICY),
    "vespo_k_neg": tried(1.5, loss_type="vespo", **OFF_POLICY),
    "vespo_k_pos": tried(1.5, loss_type="vespo", **OFF_POLICY),
    "vespo_lambda_neg": tried(1.5, loss_type="vespo", **OFF_POLICY),
    "vespo_lambda_pos": tried(1.5, loss_type="vespo", **OFF_POLICY),
}

PREFERENCES = {
    # Stock asks for the accelerator, and a CPU is none.
    "activation_offloading": tried(True, refusal="AttributeError: 'NoneType' object has no attribute 'type'"),
    "beta": tried(0.5),
    "generate_during_eval": tried(True, refusal="ValueError: `generate_during_eval=True` requires Weights"),
    "label_pad_token_id": tried(-7),
    "max_length": tried(28),
    "padding_value": tried(2),
    "precompute_ref_batch_size": tried(3, precompute_ref_log_probs=True),
    "precompute_ref_log_probs": tried(True) + tried(True, eval_strategy="steps", eval_steps=1, full=True),
    "truncation_mode": tried("keep_start", "keep_end", max_length=28),
}

DPO = {
    "discopop_tau": tried(0.2, loss_type="discopop"),
    "f_alpha_divergence_coef": tried(0.3, f_divergence_type="alpha_divergence"),
    "f_divergence_type": tried("js_divergence", "alpha_divergence")
    + tried("forward_kl", refusal="ValueError: 'forward_kl' is not a valid FDivergenceType"),
    "force_use_ref_model": tried(True),
    "label_smoothing": tried(0.2, loss_type="robust"),
    "ld_alpha": tried(0.3),
    "loss_weights": tried([0.7, 0.4], loss_type=["sigmoid", "sft"]),
    "pad_token": tried("<unk>"),
    "padding_free": tried(True, tier={"<0.29": "stock", ">=0.29": "packed"}),
    "reference_free": tried(True),
    "rpo_alpha": tried(0.5),
    "use_logits_to_keep": tried(True),
    "use_weighting": tried(True),
}

# Liger's loss leaves the mismatched rows to the patched code.
KTO_LIGER = tried(True, **LIGER | {"tier": {"<1.15": "packed+stock", ">=1.15": "packed"}})

KTO = {
    "use_liger_kernel": KTO_LIGER,
    "use_liger_loss": KTO_LIGER,
    "desirable_weight": tried(1.7),
    "undesirable_weight": tried(0.4),
}

# These have no Liger loss, so the option changes only the layers.
LIGER_LAYERS = {"use_liger_kernel": tried(True, refusal=LIGER["refusal"])}

RLOO = LIGER_LAYERS | {
    "normalize_advantages": tried(True),
    "reward_clip_range": tried((0.5, 1.5)),
}

FROM_TEXTS = {
    "activation_offloading": PREFERENCES["activation_offloading"],
    "eos_token": tried("t9"),
    "max_length": tried(28),
    "pad_token": tried("<unk>", "<eos>"),
}

PACKED_ROWS = {"packing": True, "max_length": 64}

SFT = {
    "completion_only_loss": tried(False),
    "eval_packing": tried(False, eval_strategy="steps", eval_steps=1, **PACKED_ROWS),
    "label_smoothing_factor": tried(0.1, loss_type="nll", tier="stock"),
    "packing": tried(True, max_length=64),
    "packing_strategy": tried("wrapped", "bfd_split", packing=True, max_length=24),
    "padding_free": tried(True, max_length=None),
    "shuffle_dataset": tried(True),
    "truncation_mode": PREFERENCES["truncation_mode"],
}

REWARD = LIGER_LAYERS | {"center_rewards_coefficient": tried(0.5)}

DISTILLATION = LIGER_LAYERS | {
    "beta": tried(0.0, 0.5) + tried(0.3, full=True),
    "neftune_noise_alpha": tried(5.0, tier="packed+stock"),  # the teacher has no noise
    "temperature": tried(0.6),
}

VARIANTS = {
    "grpo": COMMON | GRPO,
    "dpo": COMMON | PREFERENCES | DPO,
    "kto": COMMON | PREFERENCES | KTO,
    "rloo": COMMON | GRPO | RLOO,
    "sft": COMMON | FROM_TEXTS | SFT,
    "reward": COMMON | FROM_TEXTS | REWARD,
    "distillation": COMMON | GRPO | DISTILLATION,
}

NOT_TRIED = {
    r"use_vllm|vllm_.*": "generation by vLLM: `nox -s vllm`",
    r"ds3_gather_for_generation": "needs DeepSpeed ZeRO-3",
    r"use_transformers_(paged|continuous_batching)|transformers_continuous_batching_config": (
        "another generation loop, which regraft leaves alone"
    ),
    r"(ref_)?model_init_kwargs|trust_remote_code|is_encoder_decoder": "only says how to load the model",
    r"teacher_model_.*": "only says how to load the teacher",
    r"(model|ref)_adapter_name|assistant_only_loss": "has its own test",
    r"max_tool_calling_iterations": "bounds TRL's loop around generation, which regraft leaves alone",
    r"base_model_attribute_name": "read by Liger's loss only",
    r"dataset_(num_proc|kwargs|text_field)|chat_template_path|tools": "prepares the data only",
    r"num_completions_to_print|(wandb_)?log_unique_prompts|log_completions_hub_repo|log_multimodal": (
        "logging only"
    ),
}


def reason_not_tried(option):
    return next((reason for pattern, reason in NOT_TRIED.items() if re.fullmatch(pattern, option)), None)


def loss_types(trainer_class):
    """Read from the trainer's source, so that a new one is trained without being listed."""
    modules = {
        inspect.getmodule(base) for base in trainer_class.__mro__ if base.__module__.startswith("trl.")
    }
    source = "".join(map(inspect.getsource, modules))
    tests = re.findall(r'loss_type (?:==|in) (\[[^]]*\]|\([^)]*\)|"\w+")', source)
    return sorted(set(re.findall(r'"(\w+)"', " ".join(tests))) - {"kto_pair"})  # named only to be refused
