"""Fused kernels. Each file has the torch reference and the self-check; `*_triton.py` has the Triton source.

A module is recognised by what it computes from known numbers, never by its name.
"""

from typing import Any

import torch

Context = Any  # autograd's `ctx`, which takes any attribute


class Function(torch.autograd.Function):
    """Without the Python that `apply` runs for functorch, which costs the host as much as a launch."""

    @classmethod
    def apply(cls, *arguments: object) -> Any:
        return super(torch.autograd.Function, cls).apply(*arguments)  # type: ignore[misc]
