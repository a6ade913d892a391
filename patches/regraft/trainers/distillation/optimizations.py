"""What distillation's optimizations assume."""

from regraft.trainers.distillation.views import PROJECTS_PADDING
from regraft.trainers.online import optimizations
from regraft.trainers.shared.optimizations import SEES_PACKING
from regraft.trainers.spec import Optimization
from regraft.upstream.sources import HOOKS

# The states at padding are zeros, so all code between the backbone and the loss counts.
PACKING = Optimization(
    name="packing",
    patch="distillation",
    methods=("compute_loss",),
    alone=("_get_last_hidden_state()", HOOKS),
    overrides=("_compute_loss",),
    voided_by=SEES_PACKING,
    events=("packed",),
)

PADDING_IN_DIVERGENCE = Optimization(
    name="dropping padding in TRL's divergence",
    patch="distillation",
    methods=("_compute_loss",),
    version_range=PROJECTS_PADDING,
    events=("divergences without padding",),
)

ROLLOUTS = optimizations.of("distillation")[-1].rollouts
