"""Flash kernels for a CPU, from their documented semantics, under transformers' and torch's own wrappers."""

import contextlib
import inspect
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import torch
from transformers import modeling_flash_attention_utils as flash_utils

calls = Counter()


def attend(query, key, value, scale, causal, window, softcap=0.0, top_left=False):
    """One sequence, [length, heads, size]. The causal mask and the window hang from the bottom right."""
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
    exact = torch.promote_types(query.dtype, torch.float32)
    with torch.autocast("cpu", enabled=False):
        scores = torch.einsum("qhd,khd->hqk", query.to(exact), key.to(exact)) * (
            scale or query.shape[-1] ** -0.5
        )
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        shift = 0 if top_left else len(key) - len(query)
        behind = torch.arange(len(query))[:, None] + shift - torch.arange(len(key))
        hidden = (behind < 0) & causal | (behind > window) & (window >= 0)
        weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
        return torch.einsum("hqk,khd->qhd", weights, value.to(exact)).to(query.dtype)


def attend_each(query, key, value, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *settings):
    assert query.dtype == key.dtype == value.dtype
    assert cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32
    assert (cu_seqlens_q[-1], cu_seqlens_k[-1]) == (len(query), len(key))
    assert cu_seqlens_q.diff().max() <= max_seqlen_q and cu_seqlens_k.diff().max() <= max_seqlen_k
    spans = zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True)
    return torch.cat([attend(query[a:b], key[c:d], value[c:d], *settings) for (a, b), (c, d) in spans])


def install_flash_attn(monkeypatch, top_left=False):
    """In place of the flash-attn package. With `top_left`, as it was before its release 2.1."""

    def dense(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0):
        calls["dense"] += 1
        settings = softmax_scale, causal, window_size[0], softcap
        return torch.stack([attend(*row, *settings) for row in zip(q, k, v, strict=True)])

    def varlen(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
        dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0,
    ):  # fmt: skip
        calls["varlen"] += 1
        settings = softmax_scale, causal, window_size[0], softcap, top_left
        return attend_each(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *settings)

    def pad(states, places, rows, width):
        full = states.new_zeros(rows * width, *states.shape[1:])
        return full.index_copy(0, places.long(), states).unflatten(0, (rows, width))

    def unpad(states, mask):
        places, ends, longest = flash_utils._get_unpad_data(mask)
        return states.flatten(0, 1)[places], places, ends, longest

    if hasattr(flash_utils, "lazy_import_flash_attention"):
        has_cache_kernel = "kvcache" in inspect.getsource(flash_utils.lazy_import_flash_attention)
        loaded = (dense, varlen, *[None] * has_cache_kernel, pad, unpad)
        names = {"_lazy_imports": lambda *_, **__: loaded, "_loaded_implementation": None, "_flash_fn": None}
    else:  # before 4.56 they are globals of the module, named anew in most releases
        by_names = {
            "flash_attn_func flash_attn_2_func _flash_fn": dense,
            "flash_attn_varlen_func flash_attn_2_varlen_func _flash_varlen_fn": varlen,
            "pad_input pad_input_fa2 _pad_fn": pad,
            "unpad_input unpad_input_fa2 _unpad_fn": unpad,
            "index_first_axis": lambda states, places: states[places],
            "_flash_supports_window_size _flash_supports_window": True,
            "flash_241 _is_fa3": False,
        }
        names = {name: value for words, value in by_names.items() for name in words.split()}
    for name, value in names.items():
        monkeypatch.setattr(flash_utils, name, value, raising=False)


@contextlib.contextmanager
def torch_flash(widen=0, scale_gradient=1.0):
    """CPU kernels for torch's operators, so that their real schema and autograd formula are used."""

    def compute(query, key, value, *lengths, causal, scale=None, window_size_left=None, **options):
        assert query.dtype in (torch.float16, torch.bfloat16) and query.shape[-1] % 8 == 0
        window = -1 if window_size_left in (None, -1) else window_size_left + widen
        return attend_each(
            query, key, value, *lengths, scale, causal or options["window_size_right"] == 0, window
        )

    def forward(query, key, value, cum_q, cum_k, max_q, max_k, dropout, causal, debug, **options):
        calls["torch"] += 1
        output = compute(query, key, value, cum_q, cum_k, max_q, max_k, causal=causal, **options)
        return output, *(torch.empty(0) for _ in range(4))

    def backward(
        grad, query, key, value, output, lse, cum_q, cum_k, max_q, max_k, dropout, causal, *_, **options
    ):
        def differentiate():
            states = [x.detach().requires_grad_() for x in (query, key, value)]
            again = compute(*states, cum_q, cum_k, max_q, max_k, causal=causal, **options)
            return torch.autograd.grad(again, states, grad * scale_gradient)

        with ThreadPoolExecutor(1) as pool:  # autograd is off in the thread that runs a kernel
            return pool.submit(differentiate).result()

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield
