"""The four ways to train that are counted and timed, and CPU reference kernels for those that stock gets."""

import importlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from enum import StrEnum
from typing import Any
from unittest import mock

from torch import Tensor
from torch.nn import functional
from transformers import activations

from regraft.emulation.kernels import rms_norm
from regraft.engine.probe import live
from regraft.tools.bench.launches import branches

_FAMILIES = ("Qwen3", "Lfm2", "Llama")  # of the narrow models


class Side(StrEnum):
    PLAIN = "plain"  # stock without Hub kernels, on which the published host times were measured
    STOCK = "stock"  # as loaded by default: Hub kernels for norms, rotary embedding and activations
    TUNED = "tuned"  # and flash attention, and a fused gated MLP
    PATCHED = "patched"

    @property
    def attention(self) -> str:
        return "flash_attention_2" if self is Side.TUNED else "sdpa"


@contextmanager
def running(side: Side) -> Iterator[None]:
    """A reference has its kernel's launches and bytes. Nothing reads its values, which may be wrong."""
    # The step that is counted stands for the many that have no live check.
    changes: list[tuple[object, str, object]] = [(live, "check", lambda model, plan, *_: plan)]
    if side in (Side.STOCK, Side.TUNED):
        changes.append((activations.QuickGELUActivation, "forward", lambda _, x: functional.gelu(x)))
        for family in _FAMILIES:
            module = importlib.import_module("transformers.models.{0}.modeling_{0}".format(family.lower()))
            changes.append((getattr(module, f"{family}RMSNorm"), "forward", _norm))
            changes.append((module, "apply_rotary_pos_emb", _rotary))
            if side is Side.TUNED and family == "Qwen3":
                changes.append((module.Qwen3MLP, "forward", _gated_mlp))
    with branches.as_on_cuda(), ExitStack() as stack:
        for change in changes:
            stack.enter_context(mock.patch.object(*change))
        yield


def _norm(norm: Any, hidden: Tensor) -> Tensor:
    """The Hub's is a Triton kernel behind an autograd function in Python, much as this reference is."""
    return rms_norm(hidden, norm.weight, norm.variance_epsilon)


def _rotary(query: Tensor, key: Tensor, cos: Tensor, *_: object, **__: object) -> tuple[Tensor, Tensor]:
    return query * cos[:, None], key * cos[:, None]


def _gated_mlp(mlp: Any, hidden: Tensor) -> Tensor:
    return mlp.down_proj(mlp.gate_proj(hidden) * mlp.up_proj(hidden))
