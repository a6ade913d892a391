"""The linear layers that share an input, for one token a row: one kernel, and one more if they have LoRA.

The kernel reads each weight where the model keeps it. Only the LoRA factors and the biases are packed, for
the length of a generation. Where the base layers are quantised, or cuBLAS is faster, they run by themselves
and the kernel adds the updates to their outputs.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from regraft.engine.device import compute_dtype, kernels_of, uses_tf32
from regraft.engine.kernels import selfcheck
from regraft.engine.kernels.lora import Adapter
from regraft.engine.kernels.lora_matmuls import Frozen
from regraft.engine.kernels.swiglu import ACTIVATIONS, Activation

MOST_LAYERS = 3
_NAME = "the kernel for joined linear layers"
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_RANK_MULTIPLE = 16  # the smallest side of a matmul in Triton
_CHECKED_DROPOUT = 0.25

Way = Callable[[Tensor], list[Tensor]]
Draw = Callable[[torch.device], tuple[Tensor, int]]


class Layer(NamedTuple):
    """One linear layer, as it is for the length of a generation."""

    base: Callable[[Tensor], Tensor]  # without the adapter
    matrix: Frozen | None  # the base's weights, unless they are quantised
    adapter: Adapter | None
    width: int  # of its output


class Packed(NamedTuple):
    """The small weights of all layers. What a layer lacks is zero."""

    biases: Tensor | None  # [sum of widths]
    all_a: Tensor | None  # [layers, rank, inputs]
    all_b: Tensor | None  # [sum of widths, rank], times the scale and dropout's gain
    dropout: float


def shrink_reference(hidden: Tensor, all_a: Tensor, dropout: float, seed: Tensor | None, salt: int) -> Tensor:
    """`hidden` [rows, inputs] times each A: [layers, parts, rows, rank] in float32, to be summed over parts.

    With a `seed` [1], each layer drops entries of its own, and nothing makes up for them. The masks follow
    from `seed + salt`, but are not those that the kernel draws.
    """
    inputs = hidden.to(all_a.dtype).expand(len(all_a), -1, -1)
    if seed is not None:
        draws = torch.rand(inputs.shape, generator=torch.Generator().manual_seed(int(seed) + salt))
        inputs = inputs * (draws >= dropout).to(inputs.device)
    return (inputs.float() @ all_a.float().mT)[:, None]


def reference(
    hidden: Tensor | None,
    sources: Sequence[Tensor],
    biases: Tensor | None,
    low_ranks: Tensor | None,
    all_b: Tensor | None,
    activation: Sequence[float] | None,
    dtype: torch.dtype,
) -> Tensor:
    """Each layer's [rows, width], flattened and joined; with an activation, `activation(first) * second`.

    `sources` are the weights [width, inputs], or without `hidden` the base layers' outputs.
    """
    outputs = [x.float() if hidden is None else (hidden.to(dtype) @ x.to(dtype).T).float() for x in sources]
    widths = [output.shape[1] for output in outputs]
    if biases is not None:
        outputs = [output + bias for output, bias in zip(outputs, biases.split(widths), strict=True)]
    if low_ranks is not None and all_b is not None:
        pairs = zip(outputs, low_ranks.sum(1).to(all_b.dtype), all_b.split(widths), strict=True)
        outputs = [output + low_rank @ b.T for output, low_rank, b in pairs]
    if activation:
        outputs = [ACTIVATIONS[activation[0], activation[1]](outputs[0]) * outputs[1]]
    return torch.cat([output.flatten() for output in outputs]).to(dtype)


class Joined:
    """Some layers' outputs for inputs like `hidden` [rows, 1, inputs], with that many rows or fewer."""

    def __init__(
        self,
        layers: Sequence[Layer],
        activation: Activation | None,
        hidden: Tensor,
        draw: Draw,
    ) -> None:
        """With an activation there are two layers and one output. `draw` gives a seed and a salt."""
        self._layers, self._activation, self._draw = layers, activation, draw
        self._kernels, self._most_rows = kernels_of(hidden.device), len(hidden)
        self._matrices = [layer.matrix for layer in layers if layer.matrix]
        self._dtype = compute_dtype(self._matrices[0].weight if self._matrices else hidden)
        self._widths = [layer.width for layer in layers]

    def fastest_way(self, hidden: Tensor, in_torch: Way) -> Way:
        """The first call with each shape checks the kernels, and times them against `in_torch`."""
        adapters = [layer.adapter for layer in self._layers if layer.adapter]
        dropouts = {adapter.dropout for adapter in adapters}
        fits = {self._dtype, hidden.dtype} <= _TOLERANCE.keys() and len(dropouts) <= 1
        if not fits or any(adapter.a.device != hidden.device for adapter in adapters):
            return in_torch
        packed, variant = self._pack(hidden, max(dropouts, default=0.0)), self._variant(hidden)
        ways: list[Callable[[Draw, Tensor], list[Tensor]]] = []
        for multiplies in [True] * self._can_multiply(hidden) + [False] * bool(adapters):
            check = functools.partial(self._self_check, hidden, packed, multiplies)
            if selfcheck.passes(_NAME, "linear layers decode one by one", (variant, multiplies), check):
                ways.append(functools.partial(self._run, packed, multiplies))
        if not ways:
            return in_torch
        # Only a process's first rollout is timed, so the timing must not use up the step's seed and salts.
        fixed = hidden.new_zeros(1, dtype=torch.int64), 0
        calls = [functools.partial(way, lambda _: fixed, hidden) for way in ways]
        calls.append(functools.partial(in_torch, hidden))
        winner = selfcheck.fastest(_NAME, (variant, len(calls)), hidden.device, lambda: calls)
        return functools.partial(ways[winner], self._draw) if winner < len(ways) else in_torch

    def _run(self, packed: Packed, multiplies: bool, draw: Draw, hidden: Tensor) -> list[Tensor]:
        flat, low_ranks = hidden.flatten(0, 1).contiguous(), None
        if packed.all_a is not None:
            seed, salt = draw(flat.device) if packed.dropout else (None, 0)
            low_ranks = self._shrink(flat, packed.all_a, packed.dropout, seed, salt)
        joined = self._linear(*self._operands(hidden, packed, multiplies, low_ranks), self._most_rows)
        widths = self._widths[:1] if self._activation else self._widths
        return [part.view(len(flat), 1, -1) for part in joined.split([len(flat) * x for x in widths])]

    @property
    def _shrink(self) -> Callable[..., Tensor]:
        return cast(Callable[..., Tensor], self._kernels.lora_shrink)

    @property
    def _linear(self) -> Callable[..., Tensor]:
        return cast(Callable[..., Tensor], self._kernels.joined_linear)

    def _operands(self, hidden: Tensor, packed: Packed, multiplies: bool, low_ranks: Tensor | None) -> tuple:
        """The arguments of `reference`."""
        if multiplies:
            flat, weights = hidden.flatten(0, 1).contiguous(), [matrix.weight for matrix in self._matrices]
            return flat, weights, packed.biases, low_ranks, packed.all_b, self._activation, self._dtype
        outputs = [layer.base(hidden).flatten(0, 1).contiguous() for layer in self._layers]
        return None, outputs, None, low_ranks, packed.all_b, self._activation, outputs[0].dtype

    def _can_multiply(self, hidden: Tensor) -> bool:
        weights = [matrix.weight for matrix in self._matrices]
        return len(weights) == len(self._layers) and all(
            (x.dtype, x.device, x.shape[1]) == (weights[0].dtype, hidden.device, hidden.shape[2])
            and x.is_contiguous()
            for x in weights
        )

    def _variant(self, hidden: Tensor) -> tuple:
        """All that decides which code runs, and how fast. Row counts up to one power of two are alike."""
        layers = tuple(
            (
                *(width, matrix and (matrix.weight.dtype, matrix.bias is None)),
                adapter and (len(adapter.a), not adapter.dropout, type(adapter.base)),
            )
            for _, matrix, adapter, width in self._layers
        )
        shape = max(len(hidden) - 1, 15).bit_length(), hidden.shape[2]
        return hidden.device, hidden.dtype, self._dtype, shape, self._activation, layers

    def _pack(self, hidden: Tensor, dropout: float) -> Packed:
        zeros, layers = functools.partial(hidden.new_zeros, dtype=self._dtype), self._layers
        biases = all_a = all_b = None
        if self._can_multiply(hidden) and any(matrix.bias is not None for matrix in self._matrices):
            own = [zeros(len(weight)) if bias is None else bias for weight, bias in self._matrices]
            biases = torch.cat([bias.to(self._dtype) for bias in own])
        if rank := max(len(layer.adapter.a) if layer.adapter else 0 for layer in layers):
            rank += -rank % _RANK_MULTIPLE
            all_a, all_b = zeros(len(layers), rank, hidden.shape[2]), zeros(sum(self._widths), rank)
            for (*_, adapter, _), a, b in zip(layers, all_a, all_b.split(self._widths), strict=True):
                if adapter:
                    a[: len(adapter.a)] = adapter.a
                    b[:, : len(adapter.a)] = adapter.b.float() * (adapter.scale / (1 - dropout))
        return Packed(biases, all_a, all_b, dropout)

    @torch.no_grad()
    def _self_check(self, like: Tensor, packed: Packed, multiplies: bool) -> None:
        """With the model's base layers, and other small weights: a new adapter's B is zero."""
        generator = torch.Generator().manual_seed(0)

        def numbers(tensor: Tensor, spread: Tensor | float = 1.0) -> Tensor:
            return (torch.randn(tensor.shape, generator=generator).to(like.device) * spread).to(tensor.dtype)

        hidden, low_ranks = numbers(like), None
        spread = self._layers[0].base(hidden).float().square().mean().sqrt()  # so that every term shows
        tolerance = max(_TOLERANCE[self._dtype], _TOLERANCE[torch.float16] * uses_tf32(like.device))
        if packed.biases is not None:
            packed = packed._replace(biases=numbers(packed.biases, spread))
        if packed.all_a is not None and packed.all_b is not None:
            all_a, flat = numbers(packed.all_a, like.shape[2] ** -0.5), hidden.flatten(0, 1)
            packed = packed._replace(all_b=numbers(packed.all_b, spread * all_a.shape[1] ** -0.5))
            low_ranks = self._shrink(flat, all_a, 0.0, None, 0)
            with torch._C._DisableAutocast():
                wanted = shrink_reference(flat, all_a, 0.0, None, 0)
            selfcheck.compare("LoRA's A", low_ranks.sum(1).flatten(0, 1), wanted.flatten(0, 2), tolerance)
            if packed.dropout:
                self._check_dropout(flat, all_a)
        operands = self._operands(hidden, packed, multiplies, low_ranks)
        with torch._C._DisableAutocast():
            found, wanted = self._linear(*operands, self._most_rows), reference(*operands)
        tolerance = max(tolerance, _TOLERANCE[wanted.dtype])
        selfcheck.compare("the output", found.view(len(like), -1), wanted.view(len(like), -1), tolerance)

    def _check_dropout(self, like: Tensor, all_a: Tensor) -> None:
        """With inputs and factors of one, each result counts the entries that were kept."""
        ones, size = like.new_ones(_RANK_MULTIPLE, like.shape[1]), like.shape[1]
        seed = torch.full((1,), 2**40, device=like.device)
        runs = [self._shrink(ones, torch.ones_like(all_a), _CHECKED_DROPOUT, seed, salt) for salt in (0, 1)]
        kept = torch.stack(runs).sum(2).cpu()  # [salts, layers, rows, rank]
        deviation = (size * _CHECKED_DROPOUT * (1 - _CHECKED_DROPOUT)) ** 0.5
        errors = (kept[..., 0] - size * (1 - _CHECKED_DROPOUT)) / deviation
        differ = all(errors.diff(dim=axis).any() for axis in range(3) if errors.shape[axis] > 1)
        is_one_mask = (kept == kept[..., :1]).all()
        if not (differ and is_one_mask and errors.mean().abs() * errors.numel() ** 0.5 < 5):
            raise selfcheck.Mismatch("its dropout masks are not independent draws of the given probability")
