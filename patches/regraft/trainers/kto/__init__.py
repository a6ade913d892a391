from regraft.trainers.kto import rules, savings
from regraft.trainers.spec import TrainerSpec

SPEC = TrainerSpec(
    title="KTO", patches=rules.PATCHES, savings=savings.SAVINGS, columns=("completion", "label")
)
