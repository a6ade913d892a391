from regraft.trainers.reward import rules, savings
from regraft.trainers.spec import TrainerSpec

SPEC = TrainerSpec(
    title="Reward",
    patches=rules.PATCHES,
    head=savings.PACKING,
    packing=savings.PACKING,
    columns=("chosen", "rejected"),
    classifies=True,
    has_reference=False,
)
