import pytest
import torch
from torch import nn

import tiny
from engine.kernels.test_fusion import trained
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
