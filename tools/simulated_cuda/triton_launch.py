"""A Triton launch becomes one kernel of the device, so that it is counted, captured and replayed."""

import functools
import inspect
import itertools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from . import references, triton_interpreter
from .library import is_loaded, native

_launches: dict[int, Callable[[list[Any]], None]] = {}  # those in progress, and those in a graph
_numbers = itertools.count()


def install(interpreter: ModuleType) -> None:
    """`interpreter` is `triton.runtime.interpreter`. torch may not have been imported yet."""
    interpret = interpreter.InterpretedFunction.run

    def run(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        if not is_loaded():
            interpret(kernel, *args, grid=grid, warmup=warmup, **kwargs)
        elif not warmup:
            named = {name: value for name, value in kwargs.items() if name in kernel.arg_names}
            bound = inspect.signature(kernel.fn).bind(*args, **named)
            bound.apply_defaults()
            _launch(kernel, grid(bound.arguments) if callable(grid) else grid, bound.arguments, interpret)

    interpreter.InterpretedFunction.run = run
    triton_interpreter.repair(interpreter)


def _launch(
    kernel: Any, grid: tuple[int, ...], arguments: dict[str, Any], interpret: Callable[..., None]
) -> None:
    import torch

    name = f"{kernel.fn.__module__}.{kernel.fn.__qualname__}"
    tensors = {key: value for key, value in arguments.items() if isinstance(value, torch.Tensor)}
    for key, tensor in tensors.items():
        if not tensor.is_cuda:
            raise ValueError(f"Pointer argument {key} of {name} cannot be accessed from Triton (cpu tensor?)")
        if tensor.device.index != native.get_device():
            raise ValueError(
                f"Triton launches {name} on the current device, cuda:{native.get_device()}, "
                f"but its argument {key} is on {tensor.device}"
            )
    reference = references.of(name) if native.settings.kernels == "reference" else None
    keys, template = list(tensors), arguments | dict.fromkeys(tensors)  # a graph keeps no tensor alive

    def on_host(aliases: list[torch.Tensor]) -> None:
        given = template | dict(zip(keys, aliases, strict=True))
        if reference:
            reference(*given.values())
        else:
            with triton_interpreter.confined_to(aliases, name):
                interpret(kernel, grid=tuple(grid), warmup=False, **given)

    number = next(_numbers)
    _launches[number] = on_host
    try:
        # Neither autograd nor a mode sees a Triton launch.
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():  # noqa: SIM117
            with torch._C._AutoDispatchBelowADInplaceOrView():
                _operator()(name, list(tensors.values()), number)
    finally:
        if not native.is_capturing():
            del _launches[number]


@functools.cache
def _operator() -> Callable[..., None]:
    import torch

    from .operators import library

    library.define("triton(str name, Tensor(a!)[] tensors, int launch) -> ()")
    library.impl("triton", lambda name, tensors, launch: _launches[launch](tensors), "CPU")
    return torch.ops.simulated_cuda.triton.default
