from regraft.trainers.dpo import optimizations, rules
from regraft.trainers.spec import TrainerSpec

SPEC = TrainerSpec(
    title="DPO",
    patches=rules.PATCHES,
    head=optimizations.HEAD,
    packing=optimizations.PACKING,
    shared_passes=optimizations.SHARED_PASSES,
    spare_memory=optimizations.SPARE_MEMORY,
    columns=("chosen", "rejected"),
)
