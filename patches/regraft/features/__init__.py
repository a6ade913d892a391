"""What regraft adds around the trainers. Each is a folder with its rules and their hooks."""

from regraft.features.controls import rules as controls
from regraft.features.guards import rules as guards
from regraft.features.loop import rules as loop
from regraft.features.reference import rules as reference
from regraft.features.release_trial import rules as release_trial
from regraft.features.repairs import rules as repairs
from regraft.features.repairs import sampling as sampling_repairs
from regraft.features.steps import rules as steps
from regraft.features.stock import rules as stock
from regraft.features.summary import rules as summary
from regraft.features.vllm import rules as vllm
from regraft.rewriting import Patch

# In the order of application, and before the trainers' own.
PATCHES: tuple[Patch, ...] = (
    *repairs.PATCHES,
    *sampling_repairs.PATCHES,
    *controls.PATCHES,
    *guards.PATCHES,
    *vllm.PATCHES,
    *reference.PATCHES,
    *release_trial.PATCHES,
    *loop.PATCHES,
    *steps.PATCHES,
    *stock.PATCHES,
    *summary.PATCHES,
)
