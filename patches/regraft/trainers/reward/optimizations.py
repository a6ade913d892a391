"""What the reward trainer's packing assumes. It returns the model's own output, so overrides are safe."""

from regraft.trainers.shared.optimizations import SEES_PACKING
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
