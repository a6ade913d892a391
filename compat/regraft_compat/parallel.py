"""Threads overlap waiting for the index with parsing; processes spread the parsing over cores."""

import contextlib
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.pool import ThreadPool
from typing import Any, TypeVar

MAX_REQUESTS = 8
_MOST_PROCESSES = 2  # each holds its own syntax trees and listings
_PATIENCE_S = 60

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")


def in_parallel(
    work: Callable[[Item], Outcome], items: Iterable[Item], threads: int = MAX_REQUESTS
) -> Iterator[Outcome]:
    """In order. Unlike an executor's, these threads do not hold up the exit after Ctrl-C."""
    with ThreadPool(threads) as pool:
        yield from pool.imap(work, items)


def usable_processes() -> int:
    """Only on Linux is it safe to fork a process that has used the network."""
    return min(_MOST_PROCESSES, len(os.sched_getaffinity(0))) if sys.platform == "linux" else 1


def _is_alone() -> bool:
    """A thread that is still ending may hold a lock of a C library, which a fork would keep locked."""
    for _ in range(100):
        with contextlib.suppress(OSError):
            if len(os.listdir("/proc/self/task")) == 1:
                return True
        time.sleep(0.01)
    return False


def in_processes(produce: Callable[[Item], Iterable[Outcome]], shares: Sequence[Item]) -> Iterator[Outcome]:
    """What the shares produce, in any order. It ends early if processes die, stall or cannot start."""
    if not _is_alone():
        return
    context = multiprocessing.get_context("fork")
    children: dict[Connection, Any] = {}

    def serve(share: Item, sender: Connection) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles it
        for receiver in children:  # so that sending fails once the parent is gone
            receiver.close()
        try:
            for outcome in produce(share):
                sender.send(outcome)
        finally:
            os._exit(0)

    try:
        for share in shares:
            receiver, sender = context.Pipe(duplex=False)
            children[receiver] = context.Process(target=serve, args=(share, sender), daemon=True)
            children[receiver].start()
            sender.close()
        waiting: list[Any] = list(children)
        while waiting:
            ready: list[Any] = wait(waiting, _PATIENCE_S)
            if not ready:
                return
            try:
                yield ready[0].recv()
            except (EOFError, OSError):
                waiting.remove(ready[0])
    finally:
        for receiver, child in children.items():
            receiver.close()
            if child.pid:
                child.kill()
                child.join()
