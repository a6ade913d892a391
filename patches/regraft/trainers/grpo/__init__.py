from regraft.trainers.grpo import rules, savings
from regraft.trainers.spec import TrainerSpec

SPEC = TrainerSpec(title="GRPO", patches=rules.PATCHES, savings=savings.SAVINGS, columns=(), samples=True)
