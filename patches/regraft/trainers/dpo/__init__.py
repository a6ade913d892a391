from regraft.trainers.dpo import rules, savings
from regraft.trainers.spec import TrainerSpec

SPEC = TrainerSpec(
    title="DPO",
    patches=rules.PATCHES,
    head=savings.HEAD,
    packing=savings.PACKING,
    columns=("chosen", "rejected"),
)
