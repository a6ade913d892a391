"""Random trees of rows, and attention over them."""

import functools
from types import SimpleNamespace

import numpy as np
import torch
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.gemma2.modeling_gemma2 import eager_attention_forward

from regraft.engine.attention.dispatch import Backend, no_window
from regraft.engine.attention.packed import PackedAttention
from regraft.engine.cpu.attention import Looped
from regraft.engine.packing.prefix_tree import CachedPrefix, Row, pack

HEADS, KEY_HEADS, SIZE = 4, 2, 8


def tree(seed=0, groups=3, members=3, longest=20, reuses=False, stretch=1):
    """A system prompt, a prompt for each group, and a completion for each member."""
    draw = np.random.default_rng(seed)

    def words(least=1):
        return draw.integers(1, 1000, draw.integers(least, longest)).repeat(stretch)

    system, rows, cached = words(4), [], []
    for group in range(groups):
        prompt = np.concatenate([system, words(4)]) if group else words(4)
        rows += [Row(np.append(prompt, words()), outputs=np.array([len(prompt) - 1])) for _ in range(members)]
        if reuses and group != 1:
            cached.append(CachedPrefix(Row(prompt[:-1]), np.arange(len(prompt) - 1)))
    return pack(rows, cached)


def states(layout, dtype=torch.float32, device="cpu"):
    generator, queries = torch.Generator().manual_seed(0), len(layout.tokens)
    shapes = [(queries, HEADS), *[(layout.key_count, KEY_HEADS)] * 2]
    return [
        torch.randn(1, *shape, SIZE, generator=generator).transpose(1, 2).to(device, dtype).requires_grad_()
        for shape in shapes
    ]


def backend(name, **options):
    module = torch.nn.Linear(1, 1)
    module.is_causal, module.num_key_value_groups, module.head_dim = True, HEADS // KEY_HEADS, SIZE
    module.config = SimpleNamespace(_attn_implementation=name)
    function = eager_attention_forward if name == "eager" else ALL_ATTENTION_FUNCTIONS[name]
    return Backend(name, function, module, (), {"scaling": 0.4, **options})


def looped(layout):
    return functools.partial(Looped(layout), only_outputs=False)


def selected(layout):
    """Attention in the form that one pass selects. It takes the reused keys behind the others."""
    attention = PackedAttention(layout, no_window)
    return lambda backend, query, key, value, window: attention._causal(
        backend, window, False, query, key, value
    )


def results(form, backend, inputs, window):
    """The output and the three gradients."""
    output = form(backend, *inputs, window)
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    return [x.float() for x in (output, *torch.autograd.grad(output, inputs, upstream.to(output)))]
