from regraft.trainers.online.spec import Loss, OnlineSpec
from regraft.trainers.rloo import optimizations, rules

SPEC = OnlineSpec(
    title="RLOO",
    patches=rules.PATCHES,
    version_range=">=1.0.0",
    head=optimizations.HEAD,
    packing=optimizations.PACKING,
    shared_passes=optimizations.SHARED_PASSES,
    spare_memory=optimizations.SPARE_MEMORY,
    online=optimizations.ONLINE,
    other_optimizations=(optimizations.EXACT_RATIO,),
    loss_of=lambda _: Loss(),  # a mean over rows, with the KL term inside the advantage
    after_sampling="old_logps = $_",
    always_rescores=True,
    columns=(),
    defaults={"disable_dropout": False, "beta": 0.05, "num_generations": 2},
)
