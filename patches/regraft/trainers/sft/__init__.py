from regraft.trainers.sft import optimizations, rules
from regraft.trainers.spec import TrainerSpec

SPEC = TrainerSpec(
    title="SFT",
    patches=rules.PATCHES,
    version_range=">=1.0.0",
    head=optimizations.HEAD,
    packing=optimizations.PACKING,
    shared_passes=optimizations.SHARED_PASSES,
    spare_memory=optimizations.SPARE_MEMORY,
    other_optimizations=(optimizations.EVALUATION,),
    columns=("completion",),
    has_reference=False,
    defaults={"disable_dropout": False},
)
