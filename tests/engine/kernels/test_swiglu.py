"""The gated MLP's Triton kernels against their definition."""

import pytest
import torch

from engine.kernels.triton_tests import compiles, on_a_gpu
from regraft.engine.kernels import swiglu

triton = pytest.importorskip("triton")

from regraft.engine.kernels import swiglu_triton  # noqa: E402


@on_a_gpu
@pytest.mark.filterwarnings("ignore:overflow encountered")
@pytest.mark.parametrize("activation", swiglu.ACTIVATIONS)
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 1e-3), (torch.bfloat16, 1e-2)]
)
def test_values(activation, dtype, tolerance):
    gate, up, grad = (
        torch.randn(3, 3, 701, generator=torch.Generator().manual_seed(0)).mul(2).to("cuda", dtype)
    )
    gate[0, :4] = torch.tensor([-3000, 3000, -90, 0])  # where the exponential overflows
    exact = [x.double().requires_grad_() for x in (gate, up)]
    wanted = swiglu.ACTIVATIONS[activation](exact[0]) * exact[1]
    found = swiglu_triton.forward(gate, up, *activation), *swiglu_triton.backward(grad, gate, up, *activation)
    for ours, right in zip(found, (wanted, *torch.autograd.grad(wanted, exact, grad.double())), strict=True):
        assert ours.dtype == dtype
        torch.testing.assert_close(ours.double(), right, rtol=tolerance, atol=1e-5)


@compiles
@pytest.mark.parametrize(
    ("kernel", "tensors"), [(swiglu_triton.forward_kernel, 3), (swiglu_triton.backward_kernel, 5)]
)
def test_compiles_for_an_h100(kernel, tensors, tmp_path, monkeypatch):
    from triton.backends.compiler import GPUTarget

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    types = [*["*bf16"] * tensors, "i32", "fp32", "fp32", "constexpr"]
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(tensors + 1)}
    signature = dict(zip(kernel.arg_names, types, strict=True))
    source = triton.compiler.ASTSource(kernel, signature, {"BLOCK": swiglu_triton.BLOCK}, aligned)
    assert (
        "ld.global.v4" in triton.compile(source, GPUTarget("cuda", 90, 32)).asm["ptx"]
    )  # 16 bytes at a time
