"""One new token for each row, against its cached keys, with no wait for the device and no copy of them."""

import torch
from torch import Tensor

from regraft.engine import devices
from regraft.engine.attention.routing import Backend


def attend(backend: Backend, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """[rows, heads, 1, size] in, [rows, 1, heads, size] out. `mask` is additive, [rows, 1, 1, keys]."""
    options, (rows, heads, _, size) = backend.options, query.shape
    is_replaced = _is_replaced(backend)
    if query.stride(-1) != 1:  # as `cpu_linears` leaves it; SDPA's fused kernels would all decline
        query = query.contiguous()
    with devices.without_cudnn_attention():
        if not (is_replaced or backend.is_plain_sdpa):
            return backend(query, keys, values, mask)
        # The heads that share a key head go in as its queries, so that no key is repeated.
        grouped = query.to(keys.dtype).reshape(rows, keys.shape[1], -1, size)
        scale, dropout = options.get("scaling"), options.get("dropout") or 0.0
        cap, sinks = (options.get(name) if is_replaced else None for name in ("softcap", "s_aux"))
        if cap or sinks is not None:
            weights = _weights(grouped @ keys.mT, size**-0.5 if scale is None else scale, cap, sinks, mask)
            output = torch.nn.functional.dropout(weights, dropout).to(values.dtype) @ values
        else:
            output = torch.nn.functional.scaled_dot_product_attention(
                grouped, keys, values, mask, dropout_p=dropout, scale=scale
            )
    return output.reshape(rows, 1, heads, -1)


def is_plain(backend: Backend) -> bool:
    """Whether `attend` would compute softmax(scale q k) v and nothing more."""
    options = backend.options
    has_extras = options.get("dropout") or options.get("softcap") or options.get("s_aux") is not None
    return backend.is_plain_sdpa or (_is_replaced(backend) and not has_extras)


def _is_replaced(backend: Backend) -> bool:
    """Given a mask, a flash backend unpads the cache on the host, and flex compiles for its shape."""
    return "flash" in backend.name or backend.name == "flex_attention"


def _weights(products: Tensor, scale: float, cap: float | None, sinks: Tensor | None, mask: Tensor) -> Tensor:
    scores = products.float()
    scores = torch.add(mask, (scores * (scale / cap)).tanh_() if cap else scores, alpha=cap or scale)
    if sinks is None:
        return scores.softmax(-1)
    sink = sinks.float().view(1, *scores.shape[1:3], 1).expand(len(scores), -1, -1, -1)
    return torch.cat([scores, sink], -1).softmax(-1)[..., :-1]
