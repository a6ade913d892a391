from regraft.trainers.distillation import optimizations, rules, views
from regraft.trainers.spec import TrainerSpec

SPEC = TrainerSpec(
    title="Distillation",
    patches=rules.PATCHES,
    version_range=views.STABLE,
    head=optimizations.PACKING,
    packing=optimizations.PACKING,
    other_optimizations=(optimizations.PADDING_IN_DIVERGENCE, optimizations.ROLLOUTS),
    columns=(),
    samples=True,
    tools_since=views.TOOLS_SINCE,
    has_reference=False,
    has_teacher=True,
    defaults={"disable_dropout": False},
)
