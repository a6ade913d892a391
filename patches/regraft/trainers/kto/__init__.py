from regraft.trainers.kto import optimizations, rules
from regraft.trainers.spec import TrainerSpec

SPEC = TrainerSpec(
    title="KTO",
    patches=rules.PATCHES,
    head=optimizations.HEAD,
    packing=optimizations.PACKING,
    shared_passes=optimizations.SHARED_PASSES,
    spare_memory=optimizations.SPARE_MEMORY,
    other_optimizations=(optimizations.PREFIX_REUSE,),
    columns=("completion", "label"),
)
