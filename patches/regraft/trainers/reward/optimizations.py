"""What the reward trainer's optimizations assume. Packing gives the model's own output to any override."""

from regraft.trainers.shared.optimizations import SEES_PACKING, deferring
from regraft.trainers.spec import Optimization
from regraft.upstream.sources import HOOKS

PACKING = Optimization(
    name="packing",
    patch="reward",
    methods=("compute_loss",),
    alone=(HOOKS,),
    voided_by=SEES_PACKING,
    events=("packed",),
)
SHARED_PASSES, SPARE_MEMORY = deferring("reward")
