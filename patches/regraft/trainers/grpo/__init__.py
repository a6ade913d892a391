from regraft.trainers.grpo import rules, savings
from regraft.trainers.spec import TrainerSpec

SPEC = TrainerSpec(
    title="GRPO",
    patches=rules.PATCHES,
    head=savings.HEAD,
    packing=savings.PACKING,
    other_savings=savings.OTHERS,
    columns=(),
    samples=True,
)
