import pytest
import torch
from torch import nn

import tiny
from engine.kernels.test_fusion import trained
from engine.kernels.triton_tests import compile_launches, compiles, for_every_gpu, on_a_gpu
from regraft.engine.kernels import rms_norm
from tiny import assert_near

pytestmark = pytest.mark.usefixtures("as_gpu")


class Norm(nn.Module):
    def __init__(self, compute):
        super().__init__()
        self.weight, self.eps, self.compute = nn.Parameter(torch.ones(16)), 1e-6, compute

    def forward(self, x):
        return self.compute(x, self.weight, x.square().mean(-1, keepdim=True))


@pytest.mark.parametrize(
    ("compute", "is_fused"),
    [
        (lambda x, w, square: w * x * (square + 1e-6).rsqrt(), True),
        (lambda x, w, square: (1 + w) * x * (square + 1e-6).rsqrt(), True),
        (lambda x, w, square: w * x / (square.sqrt() + 1e-6), False),
        (lambda x, w, square: w * x * (square + 1e-5).rsqrt(), False),
        (lambda x, w, square: w * (x - x.mean(-1, keepdim=True)) * (square + 1e-6).rsqrt(), False),
    ],
)
def test_a_norm_is_known_by_what_it_computes(compute, is_fused):
    state = torch.get_rng_state()
    assert (rms_norm.fused_forward(Norm(compute)) is not None) == is_fused
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("kind", ["llama", "gemma2", "olmo2"])
@pytest.mark.parametrize("given", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("decodes", [False, True])
def test_a_norm_returns_the_type_that_its_class_does(kind, given, stored, decodes):
    norm, hidden = trained(tiny.model(kind, "eager")).model.norm.to(stored), torch.randn(2, 3, 32).to(given)
    forward = rms_norm.fused_forward(norm)
    with torch.inference_mode(decodes):
        found, own = forward(hidden), norm(hidden)
    assert found.dtype == own.dtype
    assert_near(found.float(), own.float(), 1e-2)


def test_a_norm_follows_an_epsilon_that_changes_later():
    norm, hidden = trained(tiny.model("llama", "eager")).model.norm, torch.randn(2, 3, 32)
    forward = rms_norm.fused_forward(norm)
    norm.variance_epsilon = 0.1
    assert_near(forward(hidden), norm(hidden))


@pytest.mark.parametrize("spread", [0.0, 1e-3, 1.0, 1e4])
def test_a_token_decoded_on_a_cpu_is_normed_without_torchs_operator(spread, monkeypatch):
    norm = trained(tiny.model("llama", "eager")).model.norm
    forward, hidden = rms_norm.fused_forward(norm), (spread * torch.randn(32, 5)).T[:, None]
    monkeypatch.delenv("REGRAFT_AS_GPU", raising=False)
    monkeypatch.setattr(torch, "rms_norm", None)
    with torch.inference_mode():
        torch.testing.assert_close(forward(hidden), norm(hidden))


@on_a_gpu
@pytest.mark.parametrize(("dtype", "offset"), [(torch.float32, 1.0), (torch.bfloat16, 0.0)])
def test_the_kernel_that_adds_the_residual(dtype, offset):
    kernels = pytest.importorskip("regraft.engine.kernels.rms_norm_triton")
    left, right = (
        torch.randn(3, 1, 40, device="cuda").to(dtype),
        torch.randn(3, 1, 40, device="cuda").bfloat16(),
    )
    weight = torch.randn(40, device="cuda").to(dtype)
    total, normed = kernels.add_norm(left, right, weight, 0.5, offset, dtype)
    assert torch.equal(total, left + right)
    torch.testing.assert_close(
        normed, torch.rms_norm(total.float(), [40], weight.float() + offset, 0.5).to(dtype)
    )


@compiles
@for_every_gpu
def test_that_kernel_compiles(capability, tmp_path, monkeypatch):
    kernels = pytest.importorskip("regraft.engine.kernels.rms_norm_triton")
    compiled, terms = compile_launches(monkeypatch, tmp_path, capability), torch.empty(3, 5120).bfloat16()
    kernels.add_norm(terms, terms, terms[0], 1e-6, 0.0, terms.dtype)
    assert [kernel.spilled_bytes for kernel in compiled] == [0] and "ld.global.v4" in compiled[0].ptx
