"""What regraft keeps about a trainer that samples from one hook to the next."""

from dataclasses import dataclass, field
from typing import Any

from regraft.core import state
from regraft.upstream.trainers import Inputs, OnlineTrainer

Values = Any  # what the log-prob method returns: [rows, width], or a tuple of such and None


@dataclass
class Regrouped:
    stock: list[Inputs] | None = None  # TRL's own micro-batches; None where no row has moved
    order: list[int] = field(default_factory=list)  # the stock row that is now at each place
    served: dict[int, tuple[Inputs, Values]] = field(default_factory=dict)


@dataclass
class Progress:
    micro_batch: Inputs | None = None  # while the loss scores it
    values: list[Values] | None = None  # of that micro-batch, kept or handed back for stock's metrics
    regrouped: Regrouped | None = None  # on all ranks or on none, since TRL gathers its metrics
    stock_parts: list[Inputs] | None = None  # TRL's own micro-batches, while the trainer holds ours
    may_undo: bool = (
        False  # the loss is at the first of a step's regrouped micro-batches, and can start again
    )
    run: object = None  # the trainer's state, which each call of `train` makes anew
    first_step: int = 0  # TRL's count of micro-batches when that call began


def of(trainer: OnlineTrainer) -> Progress:
    return state.part(trainer.accelerator, Progress)  # a trainer that is a dataclass has no hash
