import dataclasses
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from engine.heads import EXTRAS, linear_head, module_head, transformed
from regraft.core import notices
from regraft.engine.kernels import logprobs
from regraft.engine.kernels.logprobs import LogitTransform, Request
from regraft.engine.scoring import lm_head
from regraft.engine.scoring.lm_head import tile_rows
from tiny import assert_near

TRANSFORMS = [LogitTransform(), LogitTransform(0.25), LogitTransform(1.5, cap=3.0)]


@pytest.fixture(autouse=True)
def several_tiles(monkeypatch):
    monkeypatch.setattr(lm_head, "tile_rows", lambda *_: 8)


def parts(trainable=False, vocabulary=50):
    torch.manual_seed(0)
    hidden = torch.randn(21, 16, requires_grad=True)
    weight = (torch.randn(vocabulary, 16) / 2).requires_grad_(trainable)
    bias = torch.randn(vocabulary).requires_grad_(trainable)
    targets = torch.randint(vocabulary, (21,))
    targets[:5] = (hidden @ weight.T + bias).argmax(1)[:5]
    return hidden, weight, bias, targets


def by_definition(hidden, weight, bias, targets, transform, temperature):
    logits = transformed(torch.nn.functional.linear(hidden, weight, bias).float(), transform) / temperature
    log_probs = logits.log_softmax(1)
    return {
        "log_probs": log_probs.gather(1, targets[:, None])[:, 0],
        "log_normaliser": logits.logsumexp(1),
        "entropy": -(log_probs.exp() * log_probs).sum(1),
        "mean_logits": logits.mean(1),
        "top_token": logits.argmax(1),
        "is_top1": logits.argmax(1) == targets,
        "log_sum_sq_probs": (2 * log_probs).logsumexp(1),
    }


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("form", ["frozen", "trainable", "entropy", "module"])
@pytest.mark.parametrize("gpu", [False, True])
def test_values_and_gradients_are_those_of_the_full_logits(gpu, transform, form, monkeypatch):
    monkeypatch.setenv("REGRAFT_AS_GPU", str(int(gpu)))
    hidden, weight, bias, targets = parts(trainable=form in ("trainable", "module"))
    request = Request(0.7, EXTRAS, entropy_gradient=form in ("entropy", "module"))
    if form == "module":
        pair, values = module_head(hidden, lambda x: x @ weight.T + bias, 50, targets, transform, request)
    else:
        pair, values = linear_head(hidden, weight, bias, targets, transform, request)
    wanted = by_definition(hidden, weight, bias, targets, transform, 0.7)
    assert values.keys() == wanted.keys()
    for name, value in wanted.items():
        torch.testing.assert_close(values[name], value.detach(), atol=2e-5, rtol=1e-5)

    factors = torch.randn(21, 2) * torch.tensor([1, request.entropy_gradient])
    inputs = [part for part in (hidden, weight, bias) if part.requires_grad]
    own = torch.stack([wanted["log_probs"], wanted["entropy"]], 1)
    gradients = [torch.autograd.grad((side * factors).sum(), inputs) for side in (pair, own)]
    for found, right in zip(*gradients, strict=True):
        assert_near(found, right)


@pytest.mark.parametrize("gpu", [False, True])
def test_of_logits_that_tie_only_the_first_is_the_top_one(gpu, monkeypatch):
    monkeypatch.setenv("REGRAFT_AS_GPU", str(int(gpu)))
    logits = torch.tensor([[0.0, 2.0, 1.0, 2.0]] * 4 + [[1.0] * 4] * 4)
    request = Request(extras=frozenset({"is_top1"}))
    values, _ = logprobs.statistics(logits, torch.arange(8) % 4, LogitTransform(), request)
    assert values["is_top1"].nonzero().flatten().tolist() == [1, 4]


@pytest.mark.parametrize(("trainable", "matmuls"), [(False, 2), (True, 4)])
def test_a_frozen_head_takes_two_matmuls_a_tile(trainable, matmuls):
    hidden, weight, _, targets = parts(trainable)
    with torch.profiler.profile() as profile:
        linear_head(hidden, weight, None, targets)[0].sum().backward()
    assert sum(event.name in ("aten::mm", "aten::addmm_") for event in profile.events()) == 3 * matmuls


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_as_close_to_float32_as_plain_autograd(dtype):
    hidden, weight, bias, targets = parts(vocabulary=3000)

    def gradient(compute):
        return torch.autograd.grad(compute().sum(), hidden)[0]

    def plain():
        return by_definition(hidden, weight, bias, targets, LogitTransform(), 1.0)["log_probs"]

    exact = gradient(plain)
    with torch.autocast("cpu", dtype):
        theirs = gradient(plain)
        ours = gradient(lambda: linear_head(hidden, weight, bias, targets)[0][:, 0])
    assert 0 < (ours - exact).norm() <= 1.05 * (theirs - exact).norm()


class Watching(TorchDispatchMode):
    """The operators that run, and the bytes of each new half-precision tensor."""

    def __init__(self):
        super().__init__()
        self.names, self.halves = [], [0]

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.names.append(op.overloadpacket.__name__)
        is_new = not any(returned.alias_info for returned in op._schema.returns)
        if is_new and getattr(result, "dtype", None) is torch.bfloat16:
            self.halves.append(result.nbytes)
        return result


def under_autocast(hidden, weight, bias, targets, request):
    with torch.autocast("cpu", torch.bfloat16):
        log_probs = linear_head(hidden, weight, bias, targets, LogitTransform(), request)[0][:, 0]
    leaves = [x for x in (hidden, weight, bias) if x.requires_grad]
    return [log_probs, *torch.autograd.grad(log_probs.sum(), leaves)]


def test_a_cpu_that_acts_as_a_gpu_launches_one_kernel_a_tile_without_triton(as_gpu, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setitem(sys.modules, "regraft.engine.kernels.logprobs_triton", None)
    monkeypatch.setenv("REGRAFT_STRICT", "1")
    hidden, weight, bias, targets = parts()
    for _ in range(2):  # the first holds the self-check
        with Watching() as seen:
            linear_head(hidden, weight, bias, targets, LogitTransform(), Request(extras=EXTRAS))
    assert seen.names.count("logprobs") == 3 and "exp_" not in seen.names
    assert "the log-prob kernel passed its self-check" in notices.notes["gpu"]
    logits = torch.randn(4, 50, dtype=torch.bfloat16)
    assert logprobs.statistics(logits, targets[:4], LogitTransform(), Request(), 1.0)[1] is logits


@pytest.mark.parametrize("form", ["frozen", "entropy"])
def test_without_spare_memory_the_weight_is_cast_in_slices(form, as_gpu, monkeypatch):
    monkeypatch.setattr(lm_head, "SLICE", 700)
    inputs, request = parts(vocabulary=3000), Request(entropy_gradient=form == "entropy")
    results, whole = [], inputs[1].numel() * 2
    for spare, largest in (whole, whole), (0, 8 * 3000 * 2):  # then a tile is the largest
        with Watching() as seen:
            results.append(under_autocast(*inputs, dataclasses.replace(request, spare_bytes=spare)))
        assert max(seen.halves) == largest
    for sliced, plain in zip(*results, strict=True):
        assert_near(sliced, plain, 2**-8)


@pytest.mark.parametrize("gpu", [False, True])
def test_a_trained_head_makes_no_matmul_as_large_as_its_weight(gpu, monkeypatch):
    monkeypatch.setenv("REGRAFT_AS_GPU", str(int(gpu)))
    monkeypatch.setattr(lm_head, "ROUNDED_ROWS", 700)
    *leaves, targets = parts(trainable=True, vocabulary=3000)
    leaves = [x.detach().bfloat16().requires_grad_() for x in leaves]
    under_autocast(*leaves, targets, Request())  # the self-checks
    with Watching() as seen:
        found = under_autocast(*leaves, targets, Request())
    assert seen.halves.count(leaves[1].nbytes) == 1  # the finished gradient
    assert seen.names.count("addmm_float32") == 3 * gpu
    exact = [x.detach().float().requires_grad_() for x in leaves]
    log_probs = by_definition(*exact, targets, LogitTransform(), 1.0)["log_probs"]
    assert_near(found[2].float(), torch.autograd.grad(log_probs.sum(), exact[1])[0], 2**-7)


@pytest.mark.parametrize(("tokens", "rows"), [(10, 128), (900, 128), (2064, 384), (4096, 768), (10**6, 768)])
def test_a_tile_grows_with_the_batch_up_to_the_size_of_trls(tokens, rows):
    assert tile_rows(151936, torch.device("meta"), tokens) == rows
    assert min(rows, tokens) * 151936 <= max(1024, min(tokens, 4096)) * 32768
