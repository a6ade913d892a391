import pytest
import torch

from regraft.scoring import head
from regraft.scoring.softmax import EXTRAS, Request, Squash
from tiny import assert_near

SQUASHES = [Squash(), Squash(0.25), Squash(1.5, cap=3.0)]


@pytest.fixture(autouse=True)
def several_tiles(monkeypatch):
    monkeypatch.setattr(head, "tile_rows", lambda *_: 8)


def parts(trainable=False, vocabulary=50):
    torch.manual_seed(0)
    hidden = torch.randn(21, 16, requires_grad=True)
    weight = (torch.randn(vocabulary, 16) / 2).requires_grad_(trainable)
    bias = torch.randn(vocabulary).requires_grad_(trainable)
    targets = torch.randint(vocabulary, (21,))
    targets[:5] = (hidden @ weight.T + bias).argmax(1)[:5]
    return hidden, weight, bias, targets


def by_definition(hidden, weight, bias, targets, squash, temperature):
    raw = torch.nn.functional.linear(hidden, weight, bias).float() * squash.scale
    logits = (raw if squash.cap is None else squash.cap * torch.tanh(raw / squash.cap)) / temperature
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


@pytest.mark.parametrize("squash", SQUASHES)
@pytest.mark.parametrize("form", ["frozen", "trainable", "entropy", "opaque"])
def test_values_and_gradients_are_those_of_the_full_logits(squash, form):
    hidden, weight, bias, targets = parts(trainable=form in ("trainable", "opaque"))
    request = Request(0.7, EXTRAS, entropy_gradient=form in ("entropy", "opaque"))
    if form == "opaque":
        pair, values = head.opaque_head(hidden, lambda x: x @ weight.T + bias, 8, targets, squash, request)
    else:
        pair, values = head.linear_head(hidden, weight, bias, targets, squash, request)
    wanted = by_definition(hidden, weight, bias, targets, squash, 0.7)
    assert values.keys() == wanted.keys()
    for name, value in wanted.items():
        torch.testing.assert_close(values[name], value.detach(), atol=2e-5, rtol=1e-5)

    factors = torch.randn(21, 2) * torch.tensor([1, request.entropy_gradient])
    inputs = [part for part in (hidden, weight, bias) if part.requires_grad]
    own = torch.stack([wanted["log_probs"], wanted["entropy"]], 1)
    gradients = [torch.autograd.grad((side * factors).sum(), inputs) for side in (pair, own)]
    for found, right in zip(*gradients, strict=True):
        assert_near(found, right)


@pytest.mark.parametrize(("trainable", "products"), [(False, 2), (True, 4)])
def test_a_frozen_head_takes_two_products_a_tile(trainable, products):
    hidden, weight, _, targets = parts(trainable)
    with torch.profiler.profile() as profile:
        head.linear_head(hidden, weight, None, targets, Squash(), Request())[0].sum().backward()
    assert sum(event.name in ("aten::mm", "aten::addmm_") for event in profile.events()) == 3 * products


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_as_close_to_float32_as_plain_autograd(dtype):
    hidden, weight, bias, targets = parts(vocabulary=3000)

    def gradient(compute):
        return torch.autograd.grad(compute().sum(), hidden)[0]

    def plain():
        return by_definition(hidden, weight, bias, targets, Squash(), 1.0)["log_probs"]

    exact = gradient(plain)
    with torch.autocast("cpu", dtype):
        theirs = gradient(plain)
        ours = gradient(lambda: head.linear_head(hidden, weight, bias, targets, Squash(), Request())[0][:, 0])
    assert 0 < (ours - exact).norm() <= 1.05 * (theirs - exact).norm()
