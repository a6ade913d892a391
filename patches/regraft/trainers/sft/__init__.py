from regraft.trainers.sft import rules, savings
from regraft.trainers.spec import TrainerSpec

SPEC = TrainerSpec(
    title="SFT",
    patches=rules.PATCHES,
    head=savings.HEAD,
    packing=savings.PACKING,
    other_savings=(savings.EVALUATION,),
    columns=("completion",),
    has_reference=False,
)
