"""The quicker mode: a torch reference for each Triton kernel. Only this file names regraft's modules.

An adapter gets the reference, then the kernel's arguments in order. Unlisted kernels are interpreted.
"""

import functools
import pkgutil
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]


def _as_is(reference: Function, *arguments: Any) -> None:
    reference(*arguments)


def _gate(reference: Function, *arguments: Any) -> None:
    gate, up, product, _, a, b, _ = arguments
    product.copy_(reference(gate, up, a, b))


def _gate_backward(reference: Function, *arguments: Any) -> None:
    grad, gate, up, grad_gate, grad_up, _, a, b, _ = arguments
    for target, result in zip((grad_gate, grad_up), reference(grad, gate, up, a, b), strict=True):
        target.copy_(result)


def _decode(reference: Function, *arguments: Any) -> None:
    query, key, value, keys, values, firsts, column, output, _, _, scale, *_, is_split = arguments
    result = keys.new_empty(query.shape)
    reference([query, key, value], [keys, values], firsts, column, result, scale)
    if is_split:
        # Each part has a weighted sum, its top score and its total weight. The first gets all the weight.
        output.zero_()
        output[:, 0, :-2], output[:, 0, -1] = result.flatten(0, -2), 1
    else:
        output.copy_(result)


def _head(reference: Function, *arguments: Any) -> None:
    *tensors, grad_log_probs, grad_entropy, inner, outer, _, _ = arguments[:10]
    is_capped, *wanted, has_gradient, has_entropy_gradient = arguments[10:]
    names = "entropy", "mean_logits", "log_sum_sq_probs", "top_token is_top1"
    extras = " ".join(name for name, is_wanted in zip(names, wanted, strict=True) if is_wanted)
    grads = grad_log_probs if has_gradient else None, grad_entropy if has_entropy_gradient else None
    reference(*tensors, *grads, inner * outer, outer if is_capped else None, 1.0, extras)


_ENGINE, _EMULATION, _TRL = "regraft.engine.kernels", "regraft.emulation", "trl.kernels.chunked_logprob"
TABLE: dict[str, tuple[str, Function]] = {
    f"{_ENGINE}.swiglu_triton.forward_kernel": (f"{_EMULATION}.kernels:swiglu.function", _gate),
    f"{_ENGINE}.swiglu_triton.backward_kernel": (
        f"{_EMULATION}.kernels:swiglu_backward.function",
        _gate_backward,
    ),
    f"{_ENGINE}.decode_attention_triton.attend_kernel": (f"{_EMULATION}.attention:decode.function", _decode),
    f"{_ENGINE}.logprobs_triton.logprobs_kernel": (f"{_EMULATION}.kernels:logprob_rows.function", _head),
    f"{_TRL}._forward_kernel": (f"{_TRL}:_forward_tile", _as_is),
    f"{_TRL}._backward_kernel": (f"{_TRL}:_backward_tile", _as_is),
}


@functools.cache
def of(kernel: str) -> Function | None:
    if kernel not in TABLE:
        return None
    reference, adapter = TABLE[kernel]
    try:
        return functools.partial(adapter, pkgutil.resolve_name(reference))
    except AttributeError:
        if kernel.startswith(_ENGINE):
            raise
        return None  # a release of TRL that has only the kernel
