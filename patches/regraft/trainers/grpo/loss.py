"""What is known about GRPO's loss on this release. Whatever is not known is not relied on."""

from regraft.trainers.online.spec import Loss
from regraft.upstream import losses, releases
from regraft.upstream.trainers import GRPOTrainer


def loss_of(trainer: GRPOTrainer) -> Loss:
    rewards_entropy = bool(releases.read(trainer, GRPOTrainer, "_entropy_bonus_enabled", False))
    return Loss(
        refusal=losses.unknown(trainer.loss_type, losses.grpo()),
        split_matters=_why_split_matters(trainer, rewards_entropy),
        follows_advantages=trainer.beta == 0 and not rewards_entropy,
        clips_on_policy=trainer.loss_type == "cispo" and trainer.epsilon_high < 1,  # its cap on the ratio
        rewards_entropy=rewards_entropy,
        float32_head=releases.has(releases.FUSED_HEAD) and trainer.args.cast_lm_head_to_fp32,
    )


def _why_split_matters(trainer: GRPOTrainer, rewards_entropy: bool) -> str | None:
    if losses.GRPO_DENOMINATORS.get(trainer.loss_type) == "own tokens":
        return f"{trainer.loss_type} divides by each micro-batch's own tokens"
    if releases.read(trainer, GRPOTrainer, "top_entropy_quantile", 1.0) < 1.0 or rewards_entropy:
        return "the entropy term is taken per micro-batch"
    if releases.liger_switch(trainer.args):
        return "Liger's loss can divide by each micro-batch's own tokens"
    return None if trainer.loss_type in losses.grpo() else f"loss type {trainer.loss_type!r} is not known"
