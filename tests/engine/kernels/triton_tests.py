"""Where the tests of Triton kernels run."""

import os
import re
import subprocess
from typing import NamedTuple

import pytest
import torch

compiles = pytest.mark.skipif(os.getenv("TRITON_INTERPRET") == "1", reason="the interpreter compiles nothing")

# The shared memory that one program may have, in KiB: T4, A100, A10, L4, H100, B200 and RTX 5090.
SHARED_MEMORY = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
MOST_SPILLED_BYTES = 64  # of a thread: a few numbers, and no tile
for_every_gpu = pytest.mark.parametrize(
    "capability", [x if x == 90 else pytest.param(x, marks=pytest.mark.slow) for x in SHARED_MEMORY]
)


def on_a_gpu(test):
    """A real one if there is one. The simulated one runs the kernels under Triton's interpreter."""
    return test if torch.cuda.is_available() else pytest.mark.gpu(test)


class Compiled(NamedTuple):
    ptx: str
    registers: int
    spilled_bytes: int


def compile_launches(monkeypatch, folder, capability):
    """From now on a launch is compiled for this GPU, as its arguments specialise it, and is not run.

    Returns the list to which the results are added. A kernel must fit in the GPU's shared memory.
    """
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend
    from triton.runtime.jit import create_function_from_signature

    target, found = GPUTarget("cuda", capability, 32), []
    backend = make_backend(target)

    def run(kernel, *args, grid, warmup, **kwargs):
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        options, signature, constants, attributes = kernel._pack_args(backend, kwargs, *bind(*args, **kwargs))
        made = triton.compile(ASTSource(kernel, signature, constants, attributes), target, vars(options))
        assert made.metadata.shared <= SHARED_MEMORY[capability] * 1024
        (binary := folder / "kernel.cubin").write_bytes(made.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary], text=True)
        found.append(
            Compiled(made.asm["ptx"], *map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()))
        )

    monkeypatch.setenv("TRITON_CACHE_DIR", str(folder))
    monkeypatch.setattr(triton.JITFunction, "run", run)
    return found
