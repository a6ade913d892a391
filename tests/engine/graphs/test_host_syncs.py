import contextlib

import pytest
import torch

from regraft.engine.graphs import host_syncs, replay


def caught(x):
    with contextlib.suppress(Exception):
        x.sum().item()
    return x


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (lambda x: x * x.sum().item(), "reads"),
        (lambda x: x if x.any() else -x, "reads"),
        (lambda x: x * x.tolist()[0], "reads"),
        (lambda x: x * x.numpy()[0], "reads"),
        (lambda x: x.cpu(), "reads"),
        (lambda x: x[x > 0], "reads"),
        (lambda x: x.__setitem__(x > 0, x.neg()), "reads"),
        (lambda x: x.index_put_((x > 0,), x.sum(), accumulate=True), "reads"),
        (lambda x: x[None].__setitem__((x[:1].long() * 0, x > 0), 0), "reads"),
        (lambda x: torch.where(x > 0)[0], "reads"),
        (lambda x: x.unique(), "reads"),
        (lambda x: x.repeat_interleave(x.long()), "reads"),
        (caught, "reads"),
        (lambda x: x + torch.tensor([1.0, 2.0]), "uploads"),
        (lambda x: x + torch.tensor(1.0, device=x.device), "uploads"),
        (lambda x: x + x.new_tensor(1.0), "uploads"),
        (lambda x: x[[1, 0]], "uploads"),
    ],
)
def test_the_host_may_neither_read_nor_upload(step, reason):
    buffer = torch.ones(2)
    with pytest.raises(host_syncs.NotCapturable, match=reason), host_syncs.refused():
        step(buffer)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_number_may_be_assigned_through_a_mask(device, as_gpu):
    """Multimodal models take their placeholder tokens out of the input that way."""

    def step():
        kept = tokens.clone()
        kept[tokens == 7] = 0
        return kept

    tokens = torch.tensor([7, 1, 2], device=device)
    graph, _ = replay.capture(step, tokens.device)
    tokens.copy_(torch.tensor([3, 7, 7]))
    assert graph.replay().tolist() == [3, 0, 0]
