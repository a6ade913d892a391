from regraft.trainers.grpo import loss, rules
from regraft.trainers.online import optimizations
from regraft.trainers.online.spec import OnlineSpec

_HEAD, _PACKING, _SHARED_PASSES, _SPARE_MEMORY, _OTHERS = optimizations.of("grpo")

SPEC = OnlineSpec(
    title="GRPO",
    patches=rules.PATCHES,
    head=_HEAD,
    packing=_PACKING,
    shared_passes=_SHARED_PASSES,
    spare_memory=_SPARE_MEMORY,
    online=_OTHERS,
    loss_of=loss.loss_of,
    after_sampling="generate_every = $_",
    columns=(),
    tools_since="0.26.0",
    defaults={"disable_dropout": False},
)
