"""Keep regraft's own random numbers out of the trainer's stream."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from regraft.core.threads import thread
from regraft.engine.devices.abilities import is_host


class PrivateDraws(TorchFunctionMode):
    """In its block and its thread, sampled tokens come from generators of its own."""

    functions: tuple[Any, ...] = torch.multinomial, Tensor.multinomial, Tensor.exponential_

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._seed = seed
        self._generators: dict[torch.device, torch.Generator] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in self.functions and kwargs.get("generator") is None:
            given = (x.device for x in (*args, *kwargs.values()) if isinstance(x, Tensor))
            device = next(given, None) or torch.device(kwargs.get("device") or torch.get_default_device())
            if device not in self._generators:
                self._generators[device] = torch.Generator(device).manual_seed(self._seed)
            kwargs = {**kwargs, "generator": self._generators[device]}
        return func(*args, **kwargs)


class TrialDraws(PrivateDraws):
    """So do a trial's inputs and the weights of a new `Linear`. Not for the user's code, which seeds them."""

    functions = *PrivateDraws.functions, torch.randn, nn.init.uniform_, nn.init.kaiming_uniform_


def random_rewinder(device: torch.device) -> Callable[[], None]:
    """A function that puts the host's and the device's generators back to where they are now.

    In the background it does nothing: the trainer draws from them meanwhile, and checkpointing must
    find its dropout masks again.
    """
    if thread.is_background:
        return lambda: None
    module = None if is_host(device) else torch.get_device_module(device)
    on_host, on_device = torch.get_rng_state(), module and module.get_rng_state(device)

    def rewind() -> None:
        torch.set_rng_state(on_host)
        if module:
            module.set_rng_state(on_device, device)

    return rewind
