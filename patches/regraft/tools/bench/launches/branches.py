"""Make TRL, transformers and regraft take their CUDA branches on a CPU."""

import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import torch
from torch import Tensor
from transformers import modeling_flash_attention_utils as flash

from regraft.core import caps
from regraft.emulation import attention
from regraft.engine.scoring import cost_model
from regraft.tools import doctor
from regraft.upstream import releases

_TILES = ("_forward_tile", "_backward_tile")  # what TRL's head runs on a CPU, each for one Triton kernel


def obstacle() -> str | None:
    """Why stock TRL's launches cannot be counted here, if they cannot."""
    installed = doctor.installed("trl") or "0"
    if not caps.within(installed, releases.FUSED_HEAD_ON_CPU):
        oldest = releases.FUSED_HEAD_ON_CPU.removeprefix(">=")
        return f"TRL {installed} is too old: counting needs the fused head of TRL {oldest} or later"
    try:
        found = all(hasattr(owner, name) for owner, name in trls_kernels())
    except ImportError:
        found = False
    return None if found else f"the fused head of TRL {installed} is not one that regraft can count"


def trls_kernels() -> list[tuple[object, str]]:
    return [(importlib.import_module("trl.kernels.chunked_logprob"), name) for name in _TILES]


@contextmanager
def as_on_cuda() -> Iterator[None]:
    """Strictly, so that no fallback is counted as the fast path."""
    # By name, since only the releases that `obstacle` admits need them. The matrix pins them for those.
    loaded = _dense, _varlen, None, vars(flash)["_pad_input"], vars(flash)["_unpad_input"]
    with (
        mock.patch.dict(os.environ, REGRAFT_AS_GPU="1", REGRAFT_STRICT="1"),
        mock.patch("trl.trainer.utils._use_triton", lambda _: True),  # it then scores only labelled tokens
        mock.patch.object(
            cost_model.Sizes, "joins", lambda *_: True
        ),  # as KTO does on a real model of this depth
        mock.patch.object(torch.nn.functional, "dropout", _dropout),
        mock.patch.multiple(flash, _lazy_imports=lambda *_, **__: loaded, _loaded_implementation=None),
    ):
        yield


def _dropout(hidden: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """One kernel each way, as on CUDA."""
    return torch.native_dropout(hidden, p, True)[0] if training and p else hidden


def _dense(
    q: Tensor, k: Tensor, v: Tensor, softmax_scale: float | None = None, causal: bool = True
) -> Tensor:
    """flash-attn's `flash_attn_func`, as one operator."""
    query, key, value = (x.transpose(1, 2) for x in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(
        query, key, value, is_causal=causal and q.shape[1] > 1, scale=softmax_scale, enable_gqa=True
    ).transpose(1, 2)


def _varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    softmax_scale: float | None = None,
    causal: bool = True,
) -> Tensor:
    """flash-attn's `flash_attn_varlen_func`, as one operator."""
    cu_seqlens, max_seqlens = [cu_seqlens_q, cu_seqlens_k], [max_seqlen_q, max_seqlen_k]
    return attention.varlen([q, k, v], cu_seqlens, max_seqlens, softmax_scale, None)
