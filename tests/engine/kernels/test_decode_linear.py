"""The kernels for joined linear layers and their LoRA, against the definition."""

import pytest
import torch

import tiny
from engine.kernels.triton_tests import (
    MOST_SPILLED_BYTES,
    compile_launches,
    compiles,
    for_every_gpu,
    on_a_gpu,
)
from regraft.engine.kernels import swiglu

kernels = pytest.importorskip("regraft.engine.kernels.decode_linear_triton")

SILU, GELU = swiglu.ACTIVATIONS


@on_a_gpu
@pytest.mark.parametrize(
    ("rows", "size", "widths", "rank", "activation", "multiplies", "dtype"),
    [
        (3, 40, (20, 7, 33), 16, None, True, torch.float32),
        (70, 1100, (17,), 32, None, True, torch.float16),
        (1, 72, (16, 40), 0, None, True, torch.bfloat16),
        (5, 24, (21, 21), 16, GELU, True, torch.float32),
        (5, 24, (21, 21), 16, SILU, False, torch.float16),
        (18, 24, (9, 30, 5), 16, None, False, torch.float32),
    ],
)
def test_values(rows, size, widths, rank, activation, multiplies, dtype):
    """The input and the weights are float32, as they can be under autocast."""
    generator = torch.Generator().manual_seed(0)

    def numbers(*shape, dtype=torch.float32):
        return (torch.randn(shape, generator=generator) * shape[-1] ** -0.25).to("cuda", dtype)

    hidden, weights, biases = numbers(rows, size), [numbers(x, size) for x in widths], numbers(sum(widths))
    bases = [hidden @ weight.T + bias for weight, bias in zip(weights, biases.split(widths), strict=True)]
    wanted, low_ranks, all_b = bases, None, None
    if rank:
        all_a, all_b = numbers(len(widths), rank, size, dtype=dtype), numbers(sum(widths), rank, dtype=dtype)
        factors = zip(bases, all_a.float(), all_b.float().split(widths), strict=True)
        wanted = [base + hidden @ a.T @ b.T for base, a, b in factors]
        low_ranks = kernels.shrink(hidden, all_a, 0.0, None, 0, has_mma=True)
    if activation:
        wanted = [swiglu.reference(*wanted, activation)]
    operands = (hidden, weights, biases) if multiplies else (None, bases, None)
    found = kernels.linear(*operands, low_ranks, all_b, activation, dtype, rows, has_mma=True)
    assert found.dtype == dtype
    for ours, right in zip(found.split([x.numel() for x in wanted]), wanted, strict=True):
        tiny.assert_near(ours.float(), right.flatten(), max(1e-5, 2 * torch.finfo(dtype).eps))


@on_a_gpu
def test_each_layer_row_entry_and_call_has_a_dropout_draw_of_its_own():
    """With the identity for A, the result is the mask."""
    hidden, all_a = torch.ones(17, 32, device="cuda"), torch.eye(32, device="cuda").repeat(2, 1, 1)

    def masks(seed, salt):
        return kernels.shrink(
            hidden, all_a, 0.3, torch.tensor([seed], device="cuda"), salt, has_mma=True
        ).sum(1)

    drawn = torch.stack([masks(2**61, 0), masks(2**61, 1), masks(2**60, 0)]).cpu()
    assert torch.equal(drawn[0], masks(2**61, 0).cpu()) and drawn.unique().tolist() == [0, 1]
    assert drawn.mean() == pytest.approx(0.7, abs=0.03)
    for axis, shift in [(0, 1), (1, 1), (2, 1), (2, 16), (3, 1), (3, 2), (3, 4), (3, 16)]:
        assert (drawn == drawn.roll(shift, axis)).float().mean() == pytest.approx(0.7**2 + 0.3**2, abs=0.05)


@compiles
@for_every_gpu
@pytest.mark.parametrize(
    ("rows", "widths", "activation", "stored", "dtype"),
    [
        (8, (2048, 1024, 1024), None, torch.float16, torch.float16),
        pytest.param(64, (12288, 12288), SILU, torch.float32, torch.bfloat16, marks=pytest.mark.slow),
        pytest.param(64, (6144, 6144), SILU, torch.bfloat16, torch.bfloat16, marks=pytest.mark.slow),
        pytest.param(32, (1024,), None, torch.float32, torch.float32, marks=pytest.mark.slow),
    ],
)
def test_compiles(capability, rows, widths, activation, stored, dtype, tmp_path, monkeypatch):
    compiled, has_mma = compile_launches(monkeypatch, tmp_path, capability), capability >= 80
    hidden, weights = (
        torch.empty(rows, 2048, dtype=stored),
        [torch.empty(x, 2048, dtype=stored) for x in widths],
    )
    all_a, all_b = torch.empty(len(widths), 32, 2048, dtype=dtype), torch.empty(sum(widths), 32, dtype=dtype)
    low_ranks = kernels.shrink(hidden, all_a, 0.05, torch.tensor([1]), 0, has_mma)
    kernels.linear(hidden, weights, all_b[:, 0], low_ranks, all_b, activation, dtype, rows, has_mma)
    assert len(compiled) == 2
    for kernel in compiled:
        assert kernel.spilled_bytes <= MOST_SPILLED_BYTES and ("cp.async" in kernel.ptx) == has_mma
        assert ("mma" in kernel.ptx) == (has_mma and dtype != torch.float32)
