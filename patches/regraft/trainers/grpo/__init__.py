from regraft.trainers.grpo import loss, rules
from regraft.trainers.online import optimizations
from regraft.trainers.online.spec import OnlineSpec

_HEAD, _PACKING, _OTHERS = optimizations.of("grpo")

SPEC = OnlineSpec(
    title="GRPO",
    patches=rules.PATCHES,
    head=_HEAD,
    packing=_PACKING,
    online=_OTHERS,
    loss_of=loss.loss_of,
    after_sampling="generate_every = $_",
    columns=(),
)
