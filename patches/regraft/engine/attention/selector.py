"""Choose the form of packed attention for a layer, and check a kernel against a slower way before its use."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from regraft.core import notices
from regraft.engine.attention import flex
from regraft.engine.attention.dispatch import Attend, Backend, code_of
from regraft.engine.attention.padded import ON_SEGMENTS, OneMask, PaddedSegments
from regraft.engine.attention.varlen import BackendFlash, FlashOnRows, TorchFlash
from regraft.engine.device import compute_dtype, without_autocast
from regraft.engine.kernels import selfcheck
from regraft.engine.packing.gather import by_token
from regraft.engine.packing.prefix_tree import Layout, Row, pack

Form = Callable[[Layout, torch.device], Attend]  # it uploads its indices once; no layer then syncs

QKV = tuple[Tensor, ...]

_CHECKED_WINDOW = 16  # small, so that one key too many shows
_NOT_CHECKED = ("dropout", "s_aux", "position_bias", "head_mask")  # random, or the layer's own tensors


def needs_gradients(backend: Backend, qkv: QKV) -> bool:
    # Reentrant checkpointing has no gradients in its first pass and must choose the same in its second.
    return backend.module.training or any(x.requires_grad for x in qkv)


def choose(layout: Layout, backend: Backend, qkv: QKV, windowed: bool) -> Form:
    """A form whose number of kernels does not grow with the rows. `qkv` are [1, heads, tokens, size]."""
    passes = functools.partial(passes_check, backend, qkv, windowed)
    if backend.is_flash:
        is_right = passes(BackendFlash, f"variable-length {backend.name}", "attention runs on padded rows")
        return BackendFlash if is_right else FlashOnRows
    if backend.name == flex.NAME:
        if backend.options.get("position_bias") is not None:
            notices.note(selfcheck.TOPIC, f"{ON_SEGMENTS}, because the model adds a bias to its scores")
        # One block has nothing to skip, and would cost graphs of its own.
        elif len(layout.tokens) > flex.BLOCK and passes(flex.BlockSparse, flex.KERNEL):
            return flex.BlockSparseOrPadded
        return flex.Padded
    if reason := TorchFlash.obstacle(backend, qkv[1], qkv[2]):
        # Other backends may read distances from a query's and a key's places, which only segments preserve.
        is_small = backend.is_plain_sdpa and OneMask.suits(layout)
        way = "attention runs on a small batch as one masked call" if is_small else ON_SEGMENTS
        notices.note(selfcheck.TOPIC, f"{way}, because {reason}")
        return OneMask if is_small else PaddedSegments
    return TorchFlash if passes(TorchFlash, "torch's variable-length flash attention") else PaddedSegments


def passes_check(
    backend: Backend, qkv: QKV, windowed: bool, form: Form, kernel: str, otherwise: str = ON_SEGMENTS
) -> bool:
    """Whether the form is right for such a call. If not, the user is told what runs `otherwise`."""
    gradients, cap = needs_gradients(backend, qkv), backend.options.get("softcap")
    heads = tuple((x.shape[1], x.shape[3], x.dtype, x.stride(1) > x.stride(2)) for x in qkv)
    place = qkv[0].device, compute_dtype(qkv[2])
    variant = code_of(backend.function), place, heads, windowed, gradients, cap
    check = functools.partial(self_check, form, backend, qkv, windowed, gradients)
    return selfcheck.passes(kernel, otherwise, variant, check)


def self_check(form: Form, backend: Backend, like: QKV, windowed: bool, gradients: bool) -> None:
    """Raises if `form` differs from a way that needs no more of a kernel than the model itself does."""
    # A prompt longer than a kernel's block, with ends of one token and of many, and a row of its own.
    rows = [np.append(np.zeros(150, np.int64), np.full(length, length)) for length in (1, 37, 141)]
    layout, device = pack([Row(tokens) for tokens in (*rows, np.full(70, 70))]), like[0].device
    options = {name: value for name, value in backend.options.items() if name not in _NOT_CHECKED}
    window = _CHECKED_WINDOW if windowed else None
    if options.get("sliding_window"):
        options["sliding_window"] = window
    backend, generator = dataclasses.replace(backend, options=options), torch.Generator().manual_seed(0)
    *inputs, grad_output = (
        torch.randn(1, len(layout.tokens), x.shape[1], x.shape[3], generator=generator).to(device, x.dtype)
        for x in (*like, like[0][..., :1].expand(-1, -1, -1, like[2].shape[3]))
    )
    size = like[0].shape[3]
    inputs[0] /= (options.get("scaling") or size**-0.5) * size**0.5  # scores of about 1, whatever the scale

    def results(attend: Attend, backend: Backend) -> dict[str, Tensor]:
        qkv = [_with_strides(x, own).requires_grad_(gradients) for x, own in zip(inputs, like, strict=True)]
        output = attend(backend, qkv[0], qkv[1], qkv[2], window)
        grads = torch.autograd.grad(output, qkv, grad_output.to(output.dtype)) if gradients else ()
        names = (f"the {name} gradient" for name in ("queries'", "keys'", "values'"))
        return {"its output": output[0]} | dict(zip(names, map(by_token, grads), strict=False))

    if backend.is_flash:  # releases differ in how wide they make a flash window, so ask this one
        wanted = results(FlashOnRows(layout, device), backend)
    else:
        options = options | {"softcap": None if backend.name == "sdpa" else options.get("softcap")}
        reference = dataclasses.replace(backend, function=_reference, args=(), options=options)
        wanted = results(PaddedSegments(layout, device), reference)
    tolerance = 0.03 if compute_dtype(like[2]).itemsize == 2 or backend.is_flash else 0.005
    for name, found in results(form(layout, device), backend).items():
        selfcheck.compare(name, found, wanted[name], tolerance)


def _with_strides(by_tokens: Tensor, like: Tensor) -> Tensor:
    """Tokens or heads come first in memory, as in the model: a kernel gets those strides."""
    states = by_tokens.transpose(1, 2)
    return states.contiguous() if like.stride(1) > like.stride(2) else states


def _reference(_: object, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, **options: float) -> tuple:
    with without_autocast(query.device):
        key, value = (x.float().repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
        scores = query.float() @ key.mT * (options.get("scaling") or query.shape[-1] ** -0.5)
        if cap := options["softcap"]:
            scores = cap * torch.tanh(scores / cap)
        return (((scores + mask).softmax(-1) @ value).transpose(1, 2),)
