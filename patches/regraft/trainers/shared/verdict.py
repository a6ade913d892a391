"""What the release trial found for one trainer: which optimizations may run on this TRL's source."""

from dataclasses import dataclass, field

from regraft.core import state
from regraft.upstream.trainers import Trainer


@dataclass
class Verdict:
    """Optimizations by name. One that is in neither field is on only where its source was validated."""

    kept: list[str] = field(default_factory=list)
    off: dict[str, str] = field(default_factory=dict)  # with the reason


@dataclass
class OnTrial(Verdict):
    """In the trial itself: the optimizations under test."""

    asked: set[str] = field(default_factory=set)  # those that the run would have used


@dataclass
class _Slot:
    verdict: Verdict = field(default_factory=Verdict)


def of(trainer: Trainer) -> Verdict:
    return state.part(trainer.accelerator, _Slot).verdict  # a trainer that is a dataclass has no hash


def assign(trainer: Trainer, verdict: Verdict) -> None:
    state.part(trainer.accelerator, _Slot).verdict = verdict
