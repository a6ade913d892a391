"""What a trainer must be for each control to act, and the TRL fields that a control sets."""

from collections.abc import Iterator

from regraft.controls import options
from regraft.core import notices
from regraft.upstream import losses, releases
from regraft.upstream.configs import GRPOArgs
from regraft.upstream.trainers import GRPOTrainer


def delegate_to_trl(args: GRPOArgs) -> None:
    """With vLLM, TRL's own correction in its token_truncate mode is `tis_threshold`."""
    threshold = options.chosen(args).get("tis_threshold")
    if threshold is None or not trl_truncates(args):
        return
    if hasattr(args, "vllm_importance_sampling_mode"):
        args.vllm_importance_sampling_mode = "token_truncate"
    if hasattr(args, "vllm_importance_sampling_clip_max"):
        args.vllm_importance_sampling_clip_max = threshold
    else:
        args.vllm_importance_sampling_cap = threshold


def trl_truncates(args: GRPOArgs) -> bool:
    return bool(args.use_vllm and releases.has(releases.KEEPS_VLLM_LOGPS))


def check(trainer: GRPOTrainer) -> None:
    on, args = options.chosen(trainer.args), trainer.args
    options.refuse([f"{name} {reason}" for name, reason in _obstacles(trainer) if name in on])
    if "grpo_fp16" in on and args.use_vllm and args.vllm_mode == "server":
        notices.warn(
            "controls", "grpo_fp16 cannot set a vLLM server's precision: start it with --dtype float16"
        )


def warn_if_on_policy(trainer: GRPOTrainer) -> None:
    """Not a refusal, since the field keeps TRL's meaning."""
    args = trainer.args
    reuses_batches = args.gradient_accumulation_steps % (args.steps_per_generation * args.num_iterations)
    if args.off_policy_mask_threshold is not None and not (reuses_batches or _sampler_differs(trainer)):
        notices.warn(
            "controls",
            "off_policy_mask_threshold will mask nothing, because every batch comes from the present policy. "
            "It acts with vLLM, num_iterations > 1, async_grpo_prefetch or replay_buffer_size",
        )


def _sampler_differs(trainer: GRPOTrainer) -> bool:
    is_custom = getattr(trainer, "rollout_func", None) is not None
    is_older = options.chosen(trainer.args).keys() & {"async_grpo_prefetch", "replay_buffer_size"}
    has_own_sampler = is_custom and releases.has(releases.ROLLOUT_FUNC_WITHOUT_VLLM)
    return bool(trainer.args.use_vllm or has_own_sampler or is_older)


def _obstacles(trainer: GRPOTrainer) -> Iterator[tuple[str, str]]:
    args, release = trainer.args, releases.installed()
    if trainer.is_fsdp_enabled or getattr(trainer.accelerator.state.deepspeed_plugin, "zero_stage", 0) == 3:
        for name in ("ref_model_ema_alpha", "async_grpo_prefetch"):
            yield name, "copies whole weights, which FSDP and ZeRO-3 shard: use DDP or ZeRO-2"
    if getattr(getattr(trainer.accelerator, "parallelism_config", None), "tp_size", 1) > 1:
        for name in ("dynamic_sampling", "defer_rerolling", "replay_buffer_size", "async_grpo_prefetch"):
            yield name, "gives each rank other rows, which tensor-parallel ranks must share: set tp_size=1"
        yield "ref_model_ema_alpha", "copies whole weights, which tensor parallelism shards: set tp_size=1"
    if releases.liger_switch(args) and hasattr(trainer, "compute_liger_loss"):
        in_loss = ("skip_zero_advantage", "tis_threshold", "off_policy_mask_threshold", "ref_model_ema_alpha")
        for name in in_loss:
            yield name, "acts in TRL's own loss, which Liger's replaces: turn the Liger loss off"
    if args.loss_type not in losses.GRPO_DENOMINATORS:
        yield (
            "skip_zero_advantage",
            f"does not know the denominator of loss_type={args.loss_type!r}: choose another, or turn it off",
        )
    if args.use_vllm and args.vllm_mode == "colocate":
        if args.vllm_tensor_parallel_size > 1:
            yield (
                "async_grpo_prefetch",
                "cannot run a tensor-parallel vLLM beside training: use a vLLM server",
            )
        if getattr(args, "vllm_enable_sleep_mode", False):
            yield "async_grpo_prefetch", "keeps vLLM busy during training: turn vllm_enable_sleep_mode off"
        if releases.has(releases.UNTEMPERED_VLLM_LOGPS) and args.temperature != 1:
            yield (
                "tis_threshold",
                f"needs TRL 0.24.0 or temperature=1: in {release} vLLM's log-probs are untempered",
            )
    if args.use_vllm and not releases.has(releases.KEEPS_VLLM_LOGPS):
        yield (
            "tis_threshold",
            f"needs vLLM's log-probs, which TRL keeps from 0.23.0 on, and this is {release}",
        )
    if not _sampler_differs(trainer):
        yield (
            "tis_threshold",
            "needs a sampler that differs from the trainer, or every ratio is 1: use vLLM, "
            "a rollout_func (TRL 0.29.1 on), async_grpo_prefetch or replay_buffer_size",
        )
