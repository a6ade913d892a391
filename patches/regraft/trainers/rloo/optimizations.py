"""What RLOO's optimizations assume, beyond what GRPO's do."""

from regraft.trainers.online import optimizations
from regraft.trainers.spec import Optimization, UserCode

HEAD, PACKING, SHARED_PASSES, SPARE_MEMORY, ONLINE = optimizations.of("rloo")

EXACT_RATIO = Optimization(
    name="keeping rounding out of the on-policy ratio",
    patch="rloo",
    methods=ONLINE.regrouping.methods,
    alone=ONLINE.regrouping.alone,
    overrides=ONLINE.padding.overrides,
    voided_by=(UserCode.BETWEEN_MICRO_BATCHES,),
)
