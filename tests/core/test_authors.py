import functools

import pytest
import torch
from transformers.activations import get_activation

from regraft.core import authors


def mine(module, inputs):
    return inputs


@pytest.mark.parametrize(
    "decorate",
    [
        torch.no_grad(),
        torch.compiler.disable,
        functools.partial(torch.compiler.disable, recursive=False),
        torch._disable_dynamo,
    ],
)
def test_a_decorator_of_torchs_leaves_code_its_authors(decorate):
    assert authors.is_library_code(decorate(get_activation))
    assert authors.is_users(decorate(mine)) and authors.name(decorate(mine)).endswith("test_authors.mine")


def test_compiled_code_is_no_librarys():
    assert authors.is_users(torch.compile(get_activation))
    assert authors.is_users(torch.compile(torch.compiler.disable(get_activation)))
