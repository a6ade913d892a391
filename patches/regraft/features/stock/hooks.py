"""The notice that a trainer is stock. No torch."""

from regraft.core import notices, outcomes
from regraft.features.stock.rules import NOTICE
from regraft.trainers import TRAINERS
from regraft.upstream import releases


def announce(kind: type) -> None:
    """Of any trainer class. It says nothing unless that is, or derives from, an uncovered one of TRL's."""
    names = [base.__name__ for base in kind.__mro__ if base.__module__.startswith("trl.")]
    spec = next((spec for spec in TRAINERS.values() if spec.trainer_class in names), None)
    if not names or (spec and spec.trainer_class == names[0] and releases.has(spec.version_range)):
        return
    if spec and spec.trainer_class == names[0]:
        reason = f"regraft speeds it up on trl{spec.version_range}, and this is {releases.installed()}"
    elif spec and outcomes.is_applied(spec.name):
        reason = f"only what it inherits from {spec.trainer_class} is patched"
    else:
        reason = "regraft has no patch for it"
    if not any(note.startswith(f"{names[0]} ") for note in notices.notes[NOTICE.name]):
        notices.warn(NOTICE.name, f"{names[0]} is stock TRL's: {reason}")
