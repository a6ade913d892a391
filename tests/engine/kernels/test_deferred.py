"""A deferred tensor is its value to all code that does not know of it."""

import pytest
import torch

from regraft.engine.kernels.deferred import Deferred, Heads, Sum, computed, recipe_of

VALUE = torch.arange(24.0).view(2, 1, 3, 4)


def doubled(calls):
    return Deferred.of(Heads(VALUE.half()), torch.float32, lambda: calls.append(1) or VALUE * 2)


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x * 3,
        lambda x: VALUE + x,
        lambda x: x[..., :2],
        lambda x: x.transpose(1, 2).sum(1),
        lambda x: x.transpose(2, 3),
        lambda x: torch.cat([VALUE, x]),
        lambda x: torch.mul(VALUE, other=x),
        lambda x: x.data,
        lambda x: torch.tensor(x.tolist()),
    ],
)
def test_any_use_computes_it_once(use):
    tensor = doubled(calls := [])
    assert (tensor.shape, tensor.size(2), tensor.ndim, tensor.dtype) == (VALUE.shape, 3, 4, torch.float32)
    assert tensor.device == VALUE.device and not calls
    for _ in range(2):
        assert type(use(tensor)) is torch.Tensor and torch.equal(use(tensor), use(VALUE * 2))
    assert calls == [1] and recipe_of(tensor) is None


def test_it_keeps_its_identity_and_what_is_done_in_place():
    tensor = doubled([])
    assert tensor.to("cpu") is tensor and tensor.add_(1) is tensor
    assert torch.equal(computed(tensor), VALUE * 2 + 1)


def test_only_a_plain_addition_to_the_residual_is_deferred():
    stream = Deferred.residual(VALUE.half())
    for total in (stream + VALUE, VALUE + stream, torch.add(stream, VALUE)):
        assert isinstance(recipe_of(total), Sum) and total.dtype == torch.float32
        assert torch.equal(computed(total + VALUE), VALUE * 3)
    for total in (stream + 1, stream + VALUE[0], stream.add(VALUE, alpha=2)):
        assert type(total) is torch.Tensor
