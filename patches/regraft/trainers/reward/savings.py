"""What the reward trainer's saving assumes. It hands on the model's own output, so no override voids it."""

from regraft.trainers.shared.savings import SEES_PACKING
from regraft.trainers.spec import Saving
from regraft.upstream.bodies import HOOKS

PACKING = Saving(
    name="packing", patch="reward", methods=("compute_loss",), alone=(HOOKS,), voided_by=SEES_PACKING
)
