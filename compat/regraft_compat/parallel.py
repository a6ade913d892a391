"""Run work on a few threads, so that waiting for the index overlaps with parsing."""

from collections.abc import Callable, Iterable, Iterator
from multiprocessing.pool import ThreadPool
from typing import TypeVar

MAX_REQUESTS = 8

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")


def in_parallel(work: Callable[[Item], Outcome], items: Iterable[Item]) -> Iterator[Outcome]:
    """In order. Unlike an executor's, these threads do not hold up the exit after Ctrl-C."""
    with ThreadPool(MAX_REQUESTS) as pool:
        yield from pool.imap(work, items)
