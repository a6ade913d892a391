"""Inductor's code for CUDA cannot run here, so `torch.compile` runs what it traces operator by operator."""

from typing import Any

import torch


def _without_inductor(self: object, graph: torch.fx.GraphModule, inputs: list[Any], **_: object) -> Any:
    from torch._dynamo import lookup_backend

    return lookup_backend("aot_eager")(graph, inputs)


def install() -> None:
    torch._TorchCompileInductorWrapper.__call__ = _without_inductor  # type: ignore[method-assign, assignment]
