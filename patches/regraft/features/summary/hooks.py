"""Where the training loop meets the summary. No callback is added, so the trainer's own list stays as is."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Sequence

from tqdm import tqdm  # type: ignore[import-untyped]

from regraft.core import notices
from regraft.features import kinds
from regraft.features.bookkeeping import never_fatal
from regraft.features.summary import figures, ledger, lines, spare
from regraft.trainers import TrainerSpec
from regraft.upstream.trainers import Trainer

PATCH = "summary"
Rows = Sequence[Sequence[int]]

_sampling = threading.local()  # prefetched rollouts have a thread of their own


def take_turn(trainer: Trainer) -> None:
    if kinds.of_trainer(trainer):
        ledger.take_turn(trainer)


def summed_up(trainer: Trainer, training_loop: Callable[..., object]) -> Callable[..., object]:
    if (spec := kinds.of_trainer(trainer)) is None:
        return training_loop

    def loop(*args: object, **kwargs: object) -> object:
        account = ledger.of(trainer)
        account.at_start = account.at_last_log = account.totals()
        account.earlier_notes = frozenset(notices.notes[spec.name])
        account.owes_first_line, account.after_first_step = True, None
        result = training_loop(*args, **kwargs)
        if account.owes_first_line and account.after_first_step:  # it was stopped before its second step
            _say_first_line(trainer, spec)
        if not account.owes_first_line:  # a finished run that is resumed makes no step
            with never_fatal(PATCH, "sum up the run"):
                totals = account.totals().since(account.at_start)
                if not _is_stock(trainer, spec, totals):
                    _say(trainer, lines.last(kinds.title_of(trainer), spec, totals))
        return result

    return loop


@never_fatal(PATCH, "say what is on")
def after_step(trainer: Trainer) -> None:
    """The first line comes after the first step, or after the second if that may use spare memory."""
    if not ((spec := kinds.of_trainer(trainer)) and (account := ledger.of(trainer)).owes_first_line):
        return
    step, device = trainer.state.global_step, trainer.args.device
    if (
        account.after_first_step is None
        and step < trainer.state.max_steps
        and spare.is_possible(spec, device)
    ):
        account.after_first_step = step, account.totals()
    elif account.after_first_step is None:
        _say_first_line(trainer, spec)
    elif step > account.after_first_step[0]:  # the end of an epoch comes here too
        second_step = account.totals().since(account.after_first_step[1])
        _say_first_line(trainer, spec, spare.sentence(spec, device, second_step))


@never_fatal(PATCH, "say what is on")
def _say_first_line(trainer: Trainer, spec: TrainerSpec, *more: str) -> None:
    account = ledger.of(trainer)
    account.owes_first_line = False
    notes = [note for note in list(notices.notes[spec.name]) if note not in account.earlier_notes]
    if not _is_stock(trainer, spec, totals := account.totals().since(account.at_start)):
        _say(trainer, " ".join([lines.first(trainer, spec, totals, notes), *more]))


@never_fatal(PATCH, "add the regraft/... metrics")
def add_metrics(trainer: Trainer, logs: dict[str, object]) -> None:
    if "loss" in logs and (spec := kinds.of_trainer(trainer)):
        account = ledger.of(trainer)
        earlier, account.at_last_log = account.at_last_log, account.totals()
        found = figures.metrics(account.at_last_log.since(earlier), spec.name)
        logs.update({f"regraft/{name}": value for name, value in found.items()})


def start_sampling() -> None:
    _sampling.since = time.perf_counter()


@never_fatal(PATCH, "count the decoded tokens")
def sampled(trainer: Trainer, completions: Rows, masks: Rows | None = None) -> None:
    """A mask is 0 where a tool or an environment wrote the token."""
    running = ledger.of(trainer).running
    running.decoded_tokens += int(sum(map(len, completions) if masks is None else map(sum, masks)))
    running.decoding_seconds += time.perf_counter() - _sampling.since


def _is_stock(trainer: Trainer, spec: TrainerSpec, totals: ledger.Totals) -> bool:
    """One of TRL's other trainers, which has reached no patched call of its base class. It has said so."""
    patches = (patch.name for patch in spec.patches)
    return kinds.title_of(trainer) != spec.title and not any(figures.calls(totals, name) for name in patches)


def _say(trainer: Trainer, line: str) -> None:
    """Not by the logger, which shows only warnings until it is set up. These lines are none."""
    if trainer.accelerator.is_main_process and trainer.args.get_process_log_level() <= logging.WARNING:
        tqdm.write("regraft: " + "".join(filter(str.isprintable, line)), file=sys.stderr)
