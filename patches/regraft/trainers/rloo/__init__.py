from regraft.trainers.online.spec import Loss, OnlineSpec
from regraft.trainers.rloo import rules, savings

SPEC = OnlineSpec(
    title="RLOO",
    patches=rules.PATCHES,
    head=savings.HEAD,
    packing=savings.PACKING,
    online=savings.ONLINE,
    other_savings=(savings.EXACT_RATIO,),
    loss_of=lambda _: Loss(),  # a mean over rows, with the KL term inside the advantage
    columns=(),
)
