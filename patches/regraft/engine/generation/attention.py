"""Decode attention for layers that the decode attention kernel does not serve, and which those are."""

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from regraft.engine.attention import flex
from regraft.engine.attention.dispatch import Backend
from regraft.engine.device import without_cudnn_attention
from regraft.engine.kernels.decode_attention import Scoring


def scoring_of(backend: Backend, query: Tensor, window: int | None) -> Scoring | None:
    """None where the backend does more than the kernel can."""
    options, is_bypassed = backend.options, _is_bypassed(backend)
    if options.get("dropout") or not (is_bypassed or backend.is_plain_sdpa):
        return None
    cap, sinks = (options.get(name) if is_bypassed else None for name in ("softcap", "s_aux"))
    return Scoring(options.get("scaling") or query.shape[-1] ** -0.5, window, cap or None, sinks)


def attend(backend: Backend, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """Decode attention in torch, with no host sync and no copy of the cache. `mask` is [rows, 1, 1, keys]."""
    options, (rows, heads, _, size), is_bypassed = backend.options, query.shape, _is_bypassed(backend)
    if query.stride(-1) != 1:  # SDPA's fused kernels would all decline
        query = query.contiguous()
    with without_cudnn_attention():
        if not (is_bypassed or backend.is_plain_sdpa):
            return backend(query, keys, values, mask)
        # The heads that share a key head go in as its queries, so that no key is repeated.
        grouped = query.to(keys.dtype).reshape(rows, keys.shape[1], -1, size)
        scale, dropout = options.get("scaling"), options.get("dropout") or 0.0
        cap, sinks = (options.get(name) if is_bypassed else None for name in ("softcap", "s_aux"))
        if cap or sinks is not None:
            weights = _softmax((grouped @ keys.mT).float(), scale or size**-0.5, cap, sinks, mask)
            output = nn.functional.dropout(weights, dropout).to(values.dtype) @ values
        else:
            output = scaled_dot_product_attention(grouped, keys, values, mask, dropout, scale=scale)
    return output.reshape(rows, 1, heads, -1)


def _softmax(scores: Tensor, scale: float, cap: float | None, sinks: Tensor | None, mask: Tensor) -> Tensor:
    scores = torch.add(mask, (scores * (scale / cap)).tanh_() if cap else scores, alpha=cap or scale)
    if sinks is None:
        return scores.softmax(-1)
    sink = sinks.float().view(1, *scores.shape[1:3], 1).expand(len(scores), -1, -1, -1)
    return torch.cat([scores, sink], -1).softmax(-1)[..., :-1]


def _is_bypassed(backend: Backend) -> bool:
    """Given a mask, a flash backend unpads the cache on the host, and flex compiles for its shape."""
    return backend.is_flash or backend.name == flex.NAME
