"""One trainer's share of the process's counts: all that was counted while it had the turn. No torch."""

from collections import Counter
from dataclasses import dataclass, field

from regraft.core import changes, notices

Counts = Counter[tuple[str, str]]  # by patch and event

_ATTRIBUTE = "_regraft_ledger"  # on the trainer, which has no accelerator yet and may have no hash


@dataclass
class Totals:
    counts: Counts = field(default_factory=Counter)
    decoded_tokens: int = 0
    decoding_seconds: float = 0.0

    def since(self, earlier: "Totals") -> "Totals":
        return Totals(
            self.counts - earlier.counts,
            self.decoded_tokens - earlier.decoded_tokens,
            self.decoding_seconds - earlier.decoding_seconds,
        )

    def of(self, patch: str) -> Counter[str]:
        return Counter({event: times for (name, event), times in self.counts.items() if name == patch})


@dataclass
class Ledger:
    running: Totals = field(default_factory=Totals)
    at_start: Totals = field(default_factory=Totals)  # of this call of `train`
    at_last_log: Totals = field(default_factory=Totals)
    earlier_notes: frozenset[str] = frozenset()  # of its kind of trainer, at that start
    owes_first_line: bool = False
    after_first_step: tuple[int, Totals] | None = None  # with that step's number

    def totals(self) -> Totals:
        _turn.settle()
        return self.running.since(Totals())


@dataclass
class _Turn:
    ledger: Ledger | None = None
    settled: Counts = field(default_factory=Counter)

    def settle(self) -> None:
        # Copies, since the prefetch thread may be counting.
        patches = [(patch, dict(events)) for patch, events in dict(notices.counts).items()]
        now = Counter({(patch, event): n for patch, events in patches for event, n in events.items()})
        if self.ledger is not None:
            self.ledger.running.counts += now - self.settled
        self.settled = now

    def pass_to(self, ledger: Ledger | None) -> None:
        if ledger is not self.ledger:
            self.settle()
            self.ledger = ledger


_turn = _Turn()


def of(trainer: object) -> Ledger:
    return vars(trainer).setdefault(_ATTRIBUTE, Ledger())


def take_turn(trainer: object) -> None:
    _turn.pass_to(of(trainer))
    changes.record(_ATTRIBUTE, "", lambda: _turn.pass_to(None))  # `unpatch()` then clears the counts
