from regraft.trainers.kto import optimizations, rules
from regraft.trainers.spec import TrainerSpec

SPEC = TrainerSpec(
    title="KTO",
    patches=rules.PATCHES,
    head=optimizations.HEAD,
    packing=optimizations.PACKING,
    other_optimizations=(optimizations.PREFIX_REUSE,),
    columns=("completion", "label"),
)
