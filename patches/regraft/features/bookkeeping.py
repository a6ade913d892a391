"""Keep a failure in a summary, or in a guard's own work, from ending a run that stock would complete."""

from collections.abc import Iterator
from contextlib import contextmanager

from regraft.core import notices

_DELIBERATE = "_regraft_refusal"


def refusal(text: str) -> ValueError:
    """The error with which a guard ends a run on purpose. `never_fatal` lets it through."""
    error = ValueError(text)
    setattr(error, _DELIBERATE, True)
    return error


@contextmanager
def never_fatal(patch: str, work: str) -> Iterator[None]:
    """A block or a decorator that turns a failure into a warning. `work` completes "could not ..."."""
    try:
        yield
    except Exception as error:  # models, configs, data and replies are the user's, and can raise anything
        if hasattr(error, _DELIBERATE):
            raise
        if not any(note.startswith(f"could not {work} (") for note in list(notices.notes[patch])):
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            notices.warn(patch, f"could not {work} ({cause}). The run goes on without that")
