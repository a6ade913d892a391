"""Read how much work the GPUs have done, in all threads of this process."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from .library import native


@dataclass
class Counts:
    kernels: int = 0  # that have run, those of replays among them
    launches: int = 0  # by the host; a replay is one
    syncs: int = 0
    captures: int = 0
    replays: int = 0
    bytes_accessed: int = 0  # the sizes of each kernel's arguments and results
    bytes_uploaded: int = 0
    bytes_downloaded: int = 0
    bytes_between_gpus: int = 0
    kernels_by_name: Counter[str] = field(default_factory=Counter)
    syncs_by_cause: Counter[str] = field(default_factory=Counter)

    def _fill(self, totals: Counter[str]) -> "Counts":
        groups = {"kernel": self.kernels_by_name, "sync": self.syncs_by_cause}
        for key, total in totals.items():
            group, _, name = key.partition(":")
            if name:
                groups[group][name] = total
            else:
                setattr(self, key, total)
        return self


def counts() -> Counts:
    """Since the process started."""
    return Counts()._fill(_totals())


@contextmanager
def counting() -> Iterator[Counts]:
    """The counts of a block, which are filled in when it ends."""
    found, before = Counts(), _totals()
    try:
        yield found
    finally:
        found._fill(_totals() - before)


def _totals() -> Counter[str]:
    entries = (line.rpartition("=") for line in native.totals().decode().splitlines())
    return Counter({key: int(total) for key, _, total in entries})
