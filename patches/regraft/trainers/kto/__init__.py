from regraft.trainers.kto import rules, savings
from regraft.trainers.spec import TrainerSpec

SPEC = TrainerSpec(
    title="KTO",
    patches=rules.PATCHES,
    head=savings.HEAD,
    packing=savings.PACKING,
    other_savings=(savings.LENDING,),
    columns=("completion", "label"),
)
