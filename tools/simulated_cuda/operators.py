"""The operators that only CUDA has, or that accept more there. Each gets and returns host tensors."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import attention
from .library import native

aten = torch.ops.aten
library = torch.library.Library("simulated_cuda", "FRAGMENT")


def _widened_matmul(matmul: Callable[..., Tensor], *arguments: Any, **options: Any) -> Tensor:
    *tensors, out_dtype = arguments
    left, right = tensors[-2:]
    if left.dtype != right.dtype or out_dtype not in (left.dtype, torch.float32):
        raise RuntimeError("out_dtype must be the inputs' dtype, or float32 for half-precision inputs")
    out = options.pop("out", None)
    result = matmul(*(tensor.float() for tensor in tensors), **options).to(out_dtype)
    return result if out is None else out.resize_(result.shape).copy_(result)


def _softmax(softmax: Callable[..., Tensor], scores: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return softmax(scores.float() if half_to_float else scores, dim, False)


def _softmax_backward(
    backward: Callable[..., Tensor], grad: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype
) -> Tensor:
    return backward(grad, output, dim, grad.dtype).to(input_dtype)


def _histc(values: Tensor, *bins: Any) -> Tensor:
    return torch.histc(values if values.is_floating_point() else values.double(), *bins).to(values.dtype)


def _dropout(values: Tensor, kept: float, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    mask = torch.empty_like(values, dtype=torch.bool).bernoulli_(kept, generator=generator)
    return values * mask * (1 / kept if kept else 0.0), mask


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _rms_norm(
    hidden: Tensor, shape: list[int], weight: Tensor | None, eps: float | None
) -> tuple[Tensor, ...]:
    wide, dims = _widened(hidden), list(range(-len(shape), 0))
    factor = (
        wide.square().mean(dims, keepdim=True) + (torch.finfo(wide.dtype).eps if eps is None else eps)
    ).rsqrt()
    normed = wide * factor if weight is None else wide * factor * weight
    return normed.to(hidden.dtype).contiguous(), factor


def _rms_norm_backward(
    grad: Tensor, hidden: Tensor, shape: list[int], factor: Tensor, weight: Tensor | None, wanted: list[bool]
) -> tuple[Tensor | None, ...]:
    grad, normed, dims = _widened(grad), _widened(hidden) * factor, list(range(-len(shape), 0))
    grad_normed = grad if weight is None else grad * weight
    grad_hidden = (grad_normed - normed * (grad_normed * normed).mean(dims, keepdim=True)) * factor
    grad_weight = None
    if weight is not None and wanted[1]:
        grad_weight = (grad * normed).reshape(-1, *shape).sum(0).to(weight.dtype)
    return grad_hidden.to(hidden.dtype).contiguous() if wanted[0] else None, grad_weight


_OPERATORS: dict[str, Callable[..., Any]] = {
    **{
        f"{name}.{overload}": functools.partial(_widened_matmul, getattr(torch, name))
        for name in ("mm", "bmm", "addmm", "baddbmm")
        for overload in ("dtype", "dtype_out")
    },
    "_softmax": functools.partial(_softmax, torch._softmax),
    "_log_softmax": functools.partial(_softmax, torch._log_softmax),
    "_softmax_backward_data": functools.partial(_softmax_backward, torch._softmax_backward_data),
    "_log_softmax_backward_data": functools.partial(_softmax_backward, torch._log_softmax_backward_data),
    "histc": _histc,
    "_fused_dropout": _dropout,
    "_fused_rms_norm": _rms_norm,
    "_fused_rms_norm_backward": _rms_norm_backward,
    "_flash_attention_forward": attention.varlen,
    "_flash_attention_backward": attention.varlen_backward,
    "_scaled_dot_product_flash_attention": attention.flash,
    "_scaled_dot_product_flash_attention_backward": attention.flash_backward,
    "_scaled_dot_product_efficient_attention": attention.efficient,
    "_scaled_dot_product_efficient_attention_backward": attention.efficient_backward,
}


def register() -> None:
    for full_name, function in _OPERATORS.items():
        name, _, overload = full_name.partition(".")
        if operator := getattr(
            getattr(aten, name, None), overload or "default", None
        ):  # older torch lacks some
            library.define(str(operator._schema).removeprefix("aten::"))
            library.impl(full_name, function, "CPU")
            native.make_kernel(f"aten::{name}".encode(), overload.encode())
