"""Linear layers, norms and sampling for a few rows at a time. The model's own weights are never written."""

import functools
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from regraft.core.changes import Override
from regraft.engine.device import torch_rms_norm
from regraft.engine.kernels import lora
from regraft.engine.kernels.lora_matmuls import Frozen
from regraft.engine.model import structure

_MOST_MERGED_BYTES = 2**30
_FEW_ROWS = 64
# CPU BLAS spreads two rows over its threads but not one, and works in blocks of 16: some rows go in twice.
_FASTER_COUNT = {1: 2} | dict.fromkeys(range(11, 16), 16)


def linear_overrides(model: nn.Module) -> list[Override]:
    """Only where the arithmetic is float32, because LoRA is merged into a copy of each weight.

    In half precision a small update would round away there, and the rollouts would come from another policy.
    """
    modules, merged = structure.of(model).modules, {}
    linears = [cast(nn.Linear, m) for m in modules.values() if structure.is_plain_linear(m)]
    plain = {module: module for module in linears if module.weight.dtype == torch.float32}
    for layer, *_ in lora.fusable_layers(modules).values():
        adapter = lora.active_adapter(lora.Fusable(layer))
        is_mergeable = adapter and not adapter.dropout and adapter.a.dtype == torch.float32
        if adapter and is_mergeable and layer.base_layer in plain:
            merged[layer] = layer.base_layer, adapter
    if sum(base.weight.nbytes for base, _ in merged.values()) > _MOST_MERGED_BYTES:
        merged = {}
    found: list[Override] = [(module, "forward", functools.partial(_linear, module)) for module in plain]
    for layer, (base, adapter) in merged.items():
        matrix = Frozen(base.weight.addmm(adapter.b, adapter.a, alpha=adapter.scale), base.bias)
        found.append((layer, "forward", functools.partial(_linear, matrix)))
    return found


def _linear(matrix: nn.Linear | Frozen, hidden: Tensor) -> Tensor:
    # Read at each call: for `target_parameters`, PEFT swaps a layer's weight around it.
    weight, bias, shape = matrix.weight, matrix.bias, hidden.shape
    if not (len(shape) == 3 and shape[1] == 1 and shape[0] <= _FEW_ROWS):
        return nn.functional.linear(hidden, weight, bias)
    # With a few rows, CPU BLAS is two to four times faster when the weights are on the left.
    rows, columns = shape[0], _FASTER_COUNT.get(shape[0], shape[0])
    hidden = hidden.contiguous() if columns == rows else torch.cat([hidden, hidden[: columns - rows]])
    output = torch.mm(weight, hidden.as_strided((shape[2], columns), (1, shape[2])))
    output = output.as_strided((rows, 1, output.shape[0]), (1, 1, columns))
    return output if bias is None else output + bias


def rms_norm(hidden: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
    """On a decoded token, four operations start faster than those of torch's own norm."""
    if not torch.is_inference_mode_enabled():
        return torch_rms_norm(hidden, weight, epsilon)
    with torch._C._DisableAutocast():
        return short_rms_norm(hidden.contiguous(), weight, epsilon)


def short_rms_norm(hidden: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
    zero, least_length, root = _norm_terms(hidden.shape[-1], epsilon, hidden.dtype)
    length = torch.linalg.vector_norm(hidden, 2, -1, True, dtype=zero.dtype)
    normed = torch.addcdiv(zero, hidden, length.hypot_(least_length), value=root)
    normed = normed if weight is None else normed.mul_(weight)
    return normed if normed.dtype is hidden.dtype else normed.to(hidden.dtype)


@functools.cache
def _norm_terms(size: int, epsilon: float, dtype: torch.dtype) -> tuple[Tensor, Tensor, float]:
    """As tensors, because on a small input a cast costs as much as the arithmetic."""
    exact = torch.promote_types(dtype, torch.float32)
    zero, least_length = torch.tensor([0, (size * epsilon) ** 0.5], dtype=exact, device="cpu")
    return zero, least_length, size**0.5


def sampling_only(logits: Tensor, rows: Tensor) -> Tensor:
    """These [all rows, 1, vocabulary] logits, marked so that `torch.multinomial` works only on `rows`."""
    if not _matches_torch():
        return logits
    marked = logits.as_subclass(_MarkedLogits)
    marked.live = rows, logits.shape[::2]
    return marked


class _MarkedLogits(Tensor):
    """The mark survives the logits processors and the softmax, and so arrives at the draw."""

    live: tuple[Tensor, torch.Size] | None = None  # rows, and the shape that they are of

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence = (), kwargs: Any = None) -> object:
        live = next((x.live for x in args if isinstance(x, cls)), None)
        if func not in (torch.multinomial, torch.argmax):
            result = super().__torch_function__(func, types, args, kwargs)
            if isinstance(result, cls):
                result.live = live
            return result
        with torch._C.DisableTorchFunctionSubclass():
            is_draw = func is torch.multinomial and len(args) == 1 and kwargs == {"num_samples": 1}
            if is_draw and live and args[0].dtype == torch.float32 and args[0].shape == live[1]:
                return sample(args[0], live[0])
            return func(*args, **kwargs or {})


def sample(probabilities: Tensor, rows: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """[all rows, 1]: the draws and the random stream of `torch.multinomial`, with token 0 outside `rows`.

    Torch divides the probabilities by exponential noise, which it makes one logarithm at a time. Here the
    uniform numbers behind it are drawn for every row, and only the live rows go on, in vector instructions.
    """
    live = probabilities.index_select(0, rows)
    if not (live.sum(1) > 0).all():  # NaN included: torch has the message for it
        return torch.multinomial(probabilities, 1, generator=generator)
    uniform = torch.empty(probabilities.shape, dtype=torch.float64).uniform_(generator=generator)
    noise = uniform.index_select(0, rows).neg_().log1p_().float().neg_()
    tokens = torch.zeros(len(probabilities), 1, dtype=torch.int64)
    return tokens.index_copy_(0, rows, live.div_(noise).argmax(1, keepdim=True))


@functools.cache
def _matches_torch() -> bool:
    """How torch samples is its own business and may change, so it is checked once."""
    ours, theirs = (torch.Generator().manual_seed(0) for _ in range(2))
    probabilities = torch.linspace(0, 1, 64 * 301, device="cpu").view(301, 64).T.contiguous()
    found = sample(probabilities, torch.arange(64, device="cpu"), ours)
    is_same = torch.equal(found, torch.multinomial(probabilities, 1, generator=theirs))
    return is_same and torch.equal(ours.get_state(), theirs.get_state())
