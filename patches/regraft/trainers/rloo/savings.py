"""What RLOO's savings assume, beyond what GRPO's do."""

from regraft.trainers.online import savings
from regraft.trainers.spec import Saving, UserCode

HEAD, PACKING, ONLINE = savings.of("rloo")

EXACT_RATIO = Saving(
    name="keeping rounding out of the on-policy ratio",
    patch="rloo",
    methods=ONLINE.regrouping.methods,
    alone=ONLINE.regrouping.alone,
    overrides=ONLINE.padding.overrides,
    voided_by=(UserCode.BETWEEN_MICRO_BATCHES,),
)
