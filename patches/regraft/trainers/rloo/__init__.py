from regraft.trainers.online import savings
from regraft.trainers.online.spec import Loss, OnlineSpec
from regraft.trainers.rloo import rules

_HEAD, _PACKING, _OTHERS = savings.of("rloo")

SPEC = OnlineSpec(
    title="RLOO",
    patches=rules.PATCHES,
    head=_HEAD,
    packing=_PACKING,
    online=_OTHERS,
    loss_of=lambda _: Loss(),  # a mean over rows, with the KL term inside the advantage
    columns=(),
)
