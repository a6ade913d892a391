"""The operators that only CUDA has, against the CPU's arithmetic, and what each generation of GPU offers."""

import pytest
import torch
from torch.nn import functional

T4, H100 = pytest.mark.gpu(capability="7.5"), pytest.mark.gpu
TOLERANCE = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def assert_as_on_the_host(function, *shapes, dtype=torch.float32, on_host=None):
    """The result and the gradients."""
    torch.manual_seed(0)
    numbers = [torch.randn(shape).to(dtype) for shape in shapes]
    sides = []
    for compute, device, kind in ((function, "cuda", dtype), (on_host or function, "cpu", torch.float64)):
        inputs = [x.to(device, kind).requires_grad_() for x in numbers]
        result = compute(*inputs)
        weights = torch.linspace(-1, 1, result.numel()).view(result.shape).to(result)
        sides.append([x.cpu().double() for x in (result, *torch.autograd.grad(result, inputs, weights))])
    torch.testing.assert_close(*sides, atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype])


@pytest.mark.parametrize(
    ("dtype", "key_heads", "has_mask", "kernel"),
    [
        pytest.param(torch.bfloat16, 2, False, "flash", marks=H100),
        pytest.param(torch.bfloat16, 4, True, "efficient", marks=H100),
        pytest.param(torch.float32, 4, False, "efficient", marks=H100),
        pytest.param(torch.float32, 2, False, None, marks=H100),
        pytest.param(torch.float16, 4, False, "efficient", marks=T4),
        pytest.param(torch.bfloat16, 4, False, None, marks=T4),
    ],
    ids=str,
)
def test_attention_takes_the_kernel_that_the_gpu_has(dtype, key_heads, has_mask, kernel, simulator):
    def attend(query, key, value, mask=None):
        return functional.scaled_dot_product_attention(
            query, key, value, mask, is_causal=not has_mask, enable_gqa=key_heads != 4
        )

    shapes = (2, 4, 5, 8), *[(2, key_heads, 5, 8)] * 2, *[(2, 1, 5, 5)] * has_mask
    with simulator.counting() as counts:
        assert_as_on_the_host(attend, *shapes, dtype=dtype)
    fused = {name.split("_")[4] for name in counts.kernels_by_name if "attention" in name}
    assert fused == {kernel} - {None}


def varlen(query, key, value, window=-1, longest=4):
    ends = (torch.tensor(x, dtype=torch.int32, device="cuda") for x in ([0, 2, 5], [0, 4, 7]))
    return torch.ops.aten._flash_attention_forward(
        query, key, value, *ends, 3, longest, 0.0, True, False, window_size_left=window, window_size_right=0
    )[0]


@H100
@pytest.mark.parametrize("window", [-1, 1])
def test_varlen_attention_aligns_each_sequence_at_its_end(window):
    def masked(*states):
        behind = torch.tensor([2, 3, 4, 5, 6])[:, None] - torch.arange(7)
        is_own = torch.tensor([0, 0, 1, 1, 1])[:, None] == torch.tensor([0, 0, 0, 0, 1, 1, 1])
        mask = is_own & (behind >= 0) & (behind <= window % 100)
        by_head = (x.transpose(0, 1) for x in states)
        return functional.scaled_dot_product_attention(*by_head, mask, enable_gqa=True).transpose(0, 1)

    shapes = (5, 4, 8), (7, 2, 8), (7, 2, 8)
    assert_as_on_the_host(
        lambda *states: varlen(*states, window), *shapes, dtype=torch.float16, on_host=masked
    )


@pytest.mark.parametrize(
    ("dtype", "longest", "message"),
    [
        pytest.param(torch.float32, 4, "only supports fp16 and bf16", marks=H100),
        pytest.param(torch.float16, 3, "do not fit", marks=H100),
        pytest.param(torch.float16, 4, "only supports Ampere", marks=T4),
    ],
)
def test_varlen_attention_refuses_what_cuda_cannot_do(dtype, longest, message):
    with pytest.raises(RuntimeError, match=message):
        varlen(
            *(torch.ones(tokens, 2, 8, dtype=dtype, device="cuda") for tokens in (5, 7, 7)), longest=longest
        )


@pytest.mark.parametrize("is_hopper", [pytest.param(True, marks=H100), pytest.param(False, marks=T4)])
def test_a_t4_has_no_bfloat16_and_no_grouped_kernel(is_hopper, simulator):
    assert torch.cuda.is_bf16_supported(including_emulation=False) is is_hopper
    rows, experts = (torch.ones(shape, dtype=torch.bfloat16, device="cuda") for shape in ((4, 8), (2, 8, 8)))
    ends = torch.tensor([1, 4], dtype=torch.int32, device="cuda")
    with simulator.counting() as counts:
        result = torch._grouped_mm(rows, experts, ends)
    assert counts.syncs == (not is_hopper) and result.eq(8).all()


@H100
def test_a_norm_is_one_kernel_each_way(simulator):
    with simulator.counting() as counts:
        assert_as_on_the_host(lambda x, weight: torch.rms_norm(x, (8,), weight, 1e-6), (2, 3, 8), (8,))
    assert counts.kernels_by_name["aten::_fused_rms_norm"] == 1
    assert counts.kernels_by_name["aten::_fused_rms_norm_backward"] == 1


@H100
@pytest.mark.parametrize("softmax", [torch.softmax, torch.log_softmax])
def test_a_softmax_widens_float16(softmax):
    assert_as_on_the_host(lambda x: softmax(x, -1, dtype=torch.float32), (3, 8), dtype=torch.float16)


@H100
def test_a_matmul_adds_into_float32_and_a_histogram_takes_integers():
    total, halves = (
        torch.full((1, 1), 1000.0, device="cuda"),
        torch.full((1, 1), 0.5, device="cuda").bfloat16(),
    )
    torch.addmm(total, halves, halves, out_dtype=torch.float32, out=total)
    assert total.item() == 1000.25
    assert torch.histc(torch.tensor([0, 2, 2], device="cuda"), 3, 0, 2).tolist() == [1, 0, 2]


@H100
def test_a_compiled_function_runs_without_inductor():
    assert_as_on_the_host(torch.compile(lambda x: torch.sin(x) * 2, fullgraph=True), (4,))
