from regraft.trainers.reward import optimizations, rules
from regraft.trainers.spec import TrainerSpec

SPEC = TrainerSpec(
    title="Reward",
    patches=rules.PATCHES,
    version_range=">=1.0.0",
    head=optimizations.PACKING,
    packing=optimizations.PACKING,
    shared_passes=optimizations.SHARED_PASSES,
    spare_memory=optimizations.SPARE_MEMORY,
    columns=("chosen", "rejected"),
    classifies=True,
    has_reference=False,
)
