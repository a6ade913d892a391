"""The quicker mode: a torch reference for each Triton kernel. Only this file names regraft's modules.

An adapter gets the reference, then the kernel's arguments in order. Unlisted kernels are interpreted.
"""

import functools
import pkgutil
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]

_attended: dict[int, tuple] = {}  # by the address of the results that one kernel leaves for the next


def _as_is(reference: Function, *arguments: Any) -> None:
    reference(*arguments)


def _gate(reference: Function, *arguments: Any) -> None:
    gate, up, product, _, a, b, _ = arguments
    product.copy_(reference(gate, up, a, b))


def _gate_backward(reference: Function, *arguments: Any) -> None:
    grad, gate, up, grad_gate, grad_up, _, a, b, _ = arguments
    for target, result in zip((grad_gate, grad_up), reference(grad, gate, up, a, b), strict=True):
        target.copy_(result)


def _attend(_: Function, *arguments: Any) -> None:
    """The reference is for both kernels of decode attention, so it runs in the second one's place."""
    _, *cache, rows, prompt_lengths, _, results = arguments[:9]
    _attended[results.data_ptr()] = cache, rows, prompt_lengths, arguments[21]


def _merge(reference: Function, *arguments: Any) -> None:
    *qkv, _, _, lengths, results, _, output = arguments[:9]
    cache, rows, prompt_lengths, window = _attended.pop(results.data_ptr())
    *preparation, scale, softcap, sinks = arguments[9:20]
    groups = [rows, rows.flatten().argsort()[-len(output) :], prompt_lengths]
    reference(output, qkv, cache, groups, lengths, scale, window, softcap, sinks, *preparation)


def _add_norm(reference: Function, *arguments: Any) -> None:
    left, right, weight, total, output, epsilon, offset = arguments[:7]
    results = reference(left, right, weight, epsilon, offset, output.dtype)
    for target, result in zip((total, output), results, strict=True):
        target.copy_(result)


def _row_norms(reference: Function, *arguments: Any) -> None:
    weight, a, b, norms, scale = arguments[:5]
    norms.copy_(reference(weight.float(), a.float(), b.float(), scale))


def _shrink(reference: Function, *arguments: Any) -> None:
    hidden, all_a, low_ranks, seed, salt, dropout = arguments[:6]
    low_ranks.zero_()[:, :1] = reference(hidden, all_a, dropout, seed, salt)


def _linear(reference: Function, *arguments: Any) -> None:
    hidden, *sources, biases, low_ranks, all_b, outputs, _, a, b = arguments[:11]
    *widths, is_gated = arguments[11:15]
    sources, activation = sources[: sum(map(bool, widths))], (a, b) if is_gated else None
    outputs.copy_(reference(hidden, sources, biases, low_ranks, all_b, activation, outputs.dtype))


def _head(reference: Function, *arguments: Any) -> None:
    *tensors, grad_log_probs, grad_entropy, inner, outer, _, _ = arguments[:10]
    is_capped, *wanted, has_gradient, has_entropy_gradient = arguments[10:]
    names = "entropy", "mean_logits", "log_sum_sq_probs", "top_token is_top1"
    extras = " ".join(name for name, is_wanted in zip(names, wanted, strict=True) if is_wanted)
    grads = grad_log_probs if has_gradient else None, grad_entropy if has_entropy_gradient else None
    reference(*tensors, *grads, inner * outer, outer if is_capped else None, 1.0, extras)


_ENGINE, _EMULATION, _TRL = "regraft.engine.kernels", "regraft.emulation", "trl.kernels.chunked_logprob"
_DIVERGENCE = "trl.kernels.chunked_divergence"
TABLE: dict[str, tuple[str, Function]] = {
    f"{_ENGINE}.swiglu_triton.forward_kernel": (f"{_EMULATION}.kernels:swiglu.function", _gate),
    f"{_ENGINE}.swiglu_triton.backward_kernel": (
        f"{_EMULATION}.kernels:swiglu_backward.function",
        _gate_backward,
    ),
    f"{_ENGINE}.decode_attention_triton.attend_kernel": (
        f"{_EMULATION}.attention:decode_into.function",
        _attend,
    ),
    f"{_ENGINE}.decode_attention_triton.merge_kernel": (
        f"{_EMULATION}.attention:decode_into.function",
        _merge,
    ),
    f"{_ENGINE}.decode_linear_triton.shrink_kernel": (f"{_ENGINE}.decode_linear:shrink_reference", _shrink),
    f"{_ENGINE}.decode_linear_triton.linear_kernel": (f"{_ENGINE}.decode_linear:reference", _linear),
    f"{_ENGINE}.dora_triton.row_norms_kernel": (f"{_ENGINE}.dora:row_norms_reference", _row_norms),
    f"{_ENGINE}.rms_norm_triton.add_norm_kernel": (f"{_ENGINE}.rms_norm:add_norm_reference", _add_norm),
    f"{_ENGINE}.logprobs_triton.logprobs_kernel": (f"{_EMULATION}.kernels:logprob_rows.function", _head),
    f"{_TRL}._forward_kernel": (f"{_TRL}:_forward_tile", _as_is),
    f"{_TRL}._backward_kernel": (f"{_TRL}:_backward_tile", _as_is),
    **{
        f"{_DIVERGENCE}._{step}_kernel": (f"{_DIVERGENCE}:_{step}_tile", _as_is)
        for step in ("stats", "ratio", "jsd", "backward")
    },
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
