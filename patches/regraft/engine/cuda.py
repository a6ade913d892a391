"""The CUDA back end: which kernels a GPU gets."""

import dataclasses
import functools
import importlib.util
from collections.abc import Callable

import torch
from torch import Tensor

from regraft.engine.device import Kernels
from regraft.engine.graphs import capture

_HEAD_START_CYCLES = 20_000_000  # about 10 ms


def kernels(device: torch.device) -> Kernels:
    """The table for this GPU, this build of torch and the Triton that is installed."""
    is_ampere = torch.cuda.get_device_capability(device)[0] >= 8
    has_flash = is_ampere and torch.backends.cuda.is_flash_attention_available()
    table = Kernels(
        has_embedding_bag=True,
        addmm_float32=_addmm_float32 if hasattr(torch.ops.aten.addmm, "dtype_out") else None,  # torch 2.8
        varlen_attention=_flash_attention if has_flash else None,
        busy_seconds=_busy_seconds,
        capture=capture.capture,
    )
    if importlib.util.find_spec("triton") is None:
        return dataclasses.replace(table, lacks_triton=True)
    from regraft.engine.kernels import (
        decode_attention_triton,
        decode_linear_triton,
        dora_triton,
        logprobs_triton,
        rms_norm_triton,
        swiglu_triton,
    )

    return dataclasses.replace(
        table,
        swiglu=swiglu_triton.forward,
        swiglu_backward=swiglu_triton.backward,
        row_norms=dora_triton.row_norms,
        logprobs=logprobs_triton.launch,
        # Before Ampere, recent Triton multiplies without the tensor cores.
        decode_attention=functools.partial(decode_attention_triton.attend, has_mma=is_ampere),
        add_norm=rms_norm_triton.add_norm,
        joined_linear=functools.partial(decode_linear_triton.linear, has_mma=is_ampere),
        lora_shrink=functools.partial(decode_linear_triton.shrink, has_mma=is_ampere),
    )


def _busy_seconds(calls: list[Callable[[], object]], device: torch.device) -> float:
    """The GPU waits while the host launches, and then runs the kernels back to back, as in a graph."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    with torch.cuda.device(device):
        torch.cuda._sleep(_HEAD_START_CYCLES)
        start.record()
        for call in calls:
            call()
        end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000


def _addmm_float32(total: Tensor, left: Tensor, right: Tensor) -> None:
    torch.addmm(total, left, right, out_dtype=torch.float32, out=total)


def _flash_attention(
    qkv: list[Tensor], cu_seqlens: list, max_seqlens: list, scale: float | None, window: int | None
) -> Tensor:
    """The operator behind `torch.nn.attention.varlen`, which older torch has too."""
    return torch.ops.aten._flash_attention_forward(
        *(*qkv, *cu_seqlens, *max_seqlens),
        dropout_p=0.0,
        is_causal=window is None,
        return_debug_mask=False,
        scale=scale,
        window_size_left=-1 if window is None else window - 1,
        window_size_right=0,
    )[0]
