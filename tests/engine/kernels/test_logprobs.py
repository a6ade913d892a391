"""The log-prob kernel against its torch reference."""

import subprocess

import pytest
import torch

from engine.heads import EXTRAS, linear_head, module_head, transformed
from engine.kernels.triton_tests import compiles, on_a_gpu
from regraft import RegraftError
from regraft.core import notices
from regraft.engine.kernels import logprobs
from regraft.engine.kernels.logprobs import LogitTransform, Request
from regraft.engine.scoring import lm_head

triton = pytest.importorskip("triton")

from regraft.engine.kernels import logprobs_triton as kernel  # noqa: E402

PLAIN, CAPPED = LogitTransform(0.5), LogitTransform(1.5, 6.0)
TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


@compiles
@pytest.mark.parametrize(
    ("tile", "vocabulary", "transform", "extras", "gradient", "entropy_gradient"),
    [
        ("bf16", 151936, PLAIN, frozenset({"entropy"}), True, False),
        ("fp16", 262144, CAPPED, EXTRAS, True, True),
        ("fp32", 50257, PLAIN, frozenset(), False, False),
    ],
)
def test_compiles_for_an_h100(
    tile, vocabulary, transform, extras, gradient, entropy_gradient, tmp_path, monkeypatch
):
    from triton.backends.compiler import GPUTarget

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    constants = kernel.constants(vocabulary, transform, Request(extras=extras), gradient, entropy_gradient)
    types = [
        f"*{tile}",
        "*i64",
        "*fp32",
        "*i64",
        "*fp32",
        "*fp32",
        "fp32",
        "fp32",
        *["constexpr"] * len(constants),
    ]
    signature = dict(zip(kernel.logprobs_kernel.arg_names, types, strict=True))
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(6)}  # as torch allocates them
    source = triton.compiler.ASTSource(kernel.logprobs_kernel, signature, constants, aligned)
    compiled = triton.compile(source, GPUTarget("cuda", 90, 32), kernel.options(constants["BLOCK"]))
    assert ".target sm_90" in compiled.asm["ptx"]
    assert vocabulary % 8 or "ld.global.v4" in compiled.asm["ptx"]  # 16 bytes at a time
    (tmp_path / "kernel.cubin").write_bytes(compiled.asm["cubin"])
    usage = subprocess.check_output(
        [triton.knobs.nvidia.cuobjdump.path, "-res-usage", tmp_path / "kernel.cubin"]
    )
    assert b"STACK:0 " in usage  # no register is spilled


def sample(vocabulary, dtype=torch.float32):
    generator = torch.Generator().manual_seed(vocabulary)
    logits = (4 * torch.randn(5, vocabulary, generator=generator)).to(dtype)
    logits[3, [1, -1]] = logits[3].max() + 1  # a tie for the top, across blocks
    targets = torch.tensor([0, vocabulary - 1, int(logits[2].argmax()), vocabulary - 1, 3])
    return logits.to("cuda"), targets.to("cuda"), *torch.randn(2, 5, generator=generator).to("cuda")


@on_a_gpu
class TestKernel:
    @pytest.fixture(autouse=True)
    def strict(self, monkeypatch):
        monkeypatch.setenv("REGRAFT_STRICT", "1")

    @pytest.mark.parametrize("dtype", TOLERANCE)
    @pytest.mark.parametrize("transform", [PLAIN, CAPPED])
    @pytest.mark.parametrize("vocabulary", [7, kernel.BLOCK, 2 * kernel.BLOCK + 5])
    def test_statistics(self, vocabulary, transform, dtype):
        logits, targets, _, _ = sample(vocabulary, dtype)
        settings = targets, transform, Request(0.7, EXTRAS), 8.0
        wanted, wanted_grad = logprobs.reference_statistics(logits.clone(), *settings)
        found, grad = logprobs.statistics(logits, *settings)
        assert grad is logits
        torch.testing.assert_close(found, wanted, atol=2e-5, rtol=2e-5)
        torch.testing.assert_close(grad.float(), wanted_grad, atol=2e-4, rtol=TOLERANCE[dtype])

    @pytest.mark.parametrize("dtype", TOLERANCE)
    @pytest.mark.parametrize("transform", [PLAIN, CAPPED])
    @pytest.mark.parametrize("entropy_gradient", [False, True])
    def test_gradient(self, entropy_gradient, transform, dtype):
        logits, targets, *grad_output = sample(kernel.BLOCK + 5, dtype)
        settings = targets, transform, Request(1.3, entropy_gradient=entropy_gradient), tuple(grad_output)
        wanted = logprobs.reference_gradient(logits.clone(), *settings)
        assert logprobs.gradient(logits, *settings) is logits
        torch.testing.assert_close(logits.float(), wanted, atol=1e-5, rtol=TOLERANCE[dtype])

    @pytest.mark.filterwarnings("ignore::RuntimeWarning")
    def test_banned_tokens_count_for_nothing_and_bad_input_gives_nan(self):
        logits, targets, _, _ = sample(kernel.BLOCK + 5)
        logits[1, : kernel.BLOCK + 1] = -torch.inf
        request = Request(extras=frozenset({"entropy"}))
        wanted, _ = logprobs.reference_statistics(logits.clone(), targets, PLAIN, request)
        logits[0, 9], targets[4] = torch.nan, logits.shape[1]
        found, _ = logprobs.statistics(logits, targets, PLAIN, request)
        assert found["log_probs"].isnan().tolist() == [True, False, False, False, True]
        for name, value in wanted.items():
            torch.testing.assert_close(found[name][1:4], value[1:4])

    @pytest.mark.parametrize(("cap", "vocabulary"), [(1.0, 512), (3.0, 8192)])
    def test_a_low_cap_does_not_fail_the_self_check(self, cap, vocabulary):
        logits, targets, _, _ = sample(vocabulary)
        assert (
            logprobs.statistics(logits, targets, LogitTransform(1.0, cap), Request(1.0, EXTRAS), 1.0)[1]
            is logits
        )

    @pytest.mark.parametrize("kind", ["frozen", "trained", "module"])
    def test_in_the_head(self, kind, monkeypatch):
        monkeypatch.setattr(lm_head, "tile_rows", lambda *_: 4)
        torch.manual_seed(0)
        layer = torch.nn.Linear(8, 50, device="cuda").requires_grad_(kind != "frozen")
        hidden = torch.randn(10, 8, device="cuda", requires_grad=True)
        targets, grad_output = torch.arange(10, device="cuda"), torch.randn(10, device="cuda")
        leaves = [x for x in (hidden, *layer.parameters()) if x.requires_grad]
        parts = (layer, 50) if kind == "module" else (layer.weight, layer.bias)
        way = module_head if kind == "module" else linear_head
        found = way(hidden, *parts, targets, CAPPED, Request(0.7))[0][:, 0]
        wanted = (transformed(layer(hidden), CAPPED) / 0.7).log_softmax(-1)[range(10), targets]
        torch.testing.assert_close(
            *([x, *torch.autograd.grad(x, leaves, grad_output)] for x in (found, wanted))
        )
        assert list(notices.notes["gpu"]) == ["the log-prob kernel passed its self-check"]

    @pytest.mark.parametrize("fault", ["values", "gradient", "crash"])
    def test_a_wrong_kernel_steps_aside(self, fault, monkeypatch, caplog):
        def faulty(logits, *settings, right=logprobs._launch):
            if fault == "crash":
                raise OSError("no C compiler")
            values = right(logits, *settings)
            (logits if fault == "gradient" else values["log_probs"]).mul_(1.001)
            return values

        monkeypatch.setattr(logprobs, "_launch", faulty)
        logits, targets, _, _ = sample(100)
        settings = targets, PLAIN, Request(), 1.0
        with pytest.raises(RegraftError, match="the log-prob kernel failed its self-check"):
            logprobs.statistics(logits.clone(), *settings)
        monkeypatch.delenv("REGRAFT_STRICT")
        notices.clear()
        found = logprobs.statistics(logits.clone(), *settings)
        torch.testing.assert_close(found, logprobs.reference_statistics(logits, *settings), atol=0, rtol=0)
        assert "softmax runs in torch, because the log-prob kernel failed" in caplog.text
