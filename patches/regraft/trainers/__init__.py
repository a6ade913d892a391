"""The trainers. Each is a folder with its spec, its rules and their hooks. This page imports no torch."""

from regraft.trainers import distillation, dpo, grpo, kto, reward, rloo, sft
from regraft.trainers.spec import TrainerSpec

TRAINERS: dict[str, TrainerSpec] = {
    spec.name: spec
    for spec in (grpo.SPEC, dpo.SPEC, kto.SPEC, rloo.SPEC, sft.SPEC, reward.SPEC, distillation.SPEC)
}
