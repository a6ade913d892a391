"""Keep regraft's own work from using up the trainer's random numbers, or Dynamo's few graphs."""

import pickle
import random
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from regraft.core.threads import thread

CPU = torch.device("cpu")

# Dynamo's stance is the whole process's, and rollouts may be sampled in a thread of their own.
_switching = threading.RLock()
_stance = ExitStack()
_pauses = 0


class PrivateRng(TorchFunctionMode):
    """In its block and its thread, sampled tokens come from generators of its own."""

    functions: tuple[object, ...] = torch.multinomial, Tensor.multinomial, Tensor.exponential_

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._seed = seed
        self._generators: dict[torch.device, torch.Generator] = {}

    def __torch_function__(self, func: Any, types: object, args: Sequence = (), kwargs: Any = None) -> object:
        kwargs = kwargs or {}
        if func in self.functions and kwargs.get("generator") is None:
            given = (x.device for x in (*args, *kwargs.values()) if isinstance(x, Tensor))
            device = next(given, None) or torch.device(kwargs.get("device") or torch.get_default_device())
            if device not in self._generators:
                self._generators[device] = torch.Generator(device).manual_seed(self._seed)
            kwargs = {**kwargs, "generator": self._generators[device]}
        return func(*args, **kwargs)


class _TrialRng(PrivateRng):
    functions = *PrivateRng.functions, torch.randn, nn.init.uniform_, nn.init.kaiming_uniform_


@contextmanager
def cpu_trial() -> Iterator[None]:
    """Compute in plain float32 on the CPU, always with the same random inputs and new weights."""
    restore_rng = save_rng(CPU)  # the code on trial may draw too
    try:
        with CPU, _TrialRng(0), torch.autocast("cpu", enabled=False):
            yield
    finally:
        restore_rng()


def save_rng(device: torch.device) -> Callable[[], None]:
    """Return a function that puts the host's and the device's generators back to where they are now.

    In the background it does nothing: the trainer draws from them meanwhile, and checkpointing must find its
    dropout masks again.
    """
    if thread.is_background:
        return lambda: None
    on_host, *on_device = _rng_state(device)

    def restore() -> None:
        torch.set_rng_state(on_host)
        if on_device:
            torch.get_device_module(device).set_rng_state(*on_device, device)

    return restore


def draw_detector(device: torch.device) -> Callable[[], bool]:
    """Return a function that says if the host's or the device's generator has moved since now."""
    before = _rng_state(device)
    return lambda: not all(map(torch.equal, _rng_state(device), before))


@contextmanager
def watching_draws(modules: Sequence[nn.Module], device: torch.device) -> Iterator[Callable[[], bool]]:
    """Gives a function that says if the block has drawn random numbers so far.

    Python's generator, NumPy's and the layers' own are put back afterwards. torch's are left to `save_rng`.
    """
    values = list(chain.from_iterable(map(dict.values, map(vars, modules))))
    own = (
        [x for x in values if type(x) is torch.Generator] if torch.Generator in set(map(type, values)) else []
    )

    def now() -> tuple[list[Tensor], bytes]:
        others = pickle.dumps((random.getstate(), np.random.get_state()))
        return [*(generator.get_state() for generator in own), *_rng_state(device)], others

    def has_drawn() -> bool:
        states, others = now()
        return others != before[1] or not all(map(torch.equal, states, before[0]))

    before, of_python, of_numpy = now(), random.getstate(), np.random.get_state()
    try:
        yield has_drawn
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)
        for generator, state in zip(own, before[0], strict=False):
            generator.set_state(state)


def _rng_state(device: torch.device) -> list[Tensor]:
    """Of the host's generator, and of the device's if it has its own."""
    module = torch.get_device_module(device)
    return [
        torch.get_rng_state(),
        *([module.get_rng_state(device)] if hasattr(module, "get_rng_state") else []),
    ]


def is_dynamo_paused() -> bool:
    """Whether any thread is inside `dynamo_paused`."""
    return _pauses > 0


@contextmanager
def dynamo_paused() -> Iterator[None]:
    """Compiled functions run as plain Python. Blocks of several threads may end in any order."""
    _add_pauses(+1)
    try:
        yield
    finally:
        _add_pauses(-1)


@contextmanager
def dynamo_resumed() -> Iterator[None]:
    """Restore the user's own stance, for one call that must not run as plain Python."""
    with _switching:
        pauses = _pauses
        _add_pauses(-pauses)
        try:
            yield
        finally:
            _add_pauses(pauses)


def _add_pauses(more: int) -> None:
    global _pauses
    with _switching:
        if more > 0 and not _pauses:
            _stance.enter_context(torch.compiler.set_stance("force_eager"))  # type: ignore[arg-type]
        _pauses += more
        if not _pauses:
            _stance.close()
