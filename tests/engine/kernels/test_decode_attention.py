"""Decode attention against its definition: the torch reference, the emulated operator and the kernels."""

import numpy as np
import pytest
import torch

from engine.kernels.triton_tests import (
    MOST_SPILLED_BYTES,
    compile_launches,
    compiles,
    for_every_gpu,
    on_a_gpu,
)
from regraft.engine.kernels import decode_attention
from regraft.engine.kernels.decode_attention import Groups, LayerCache, Scoring
from regraft.engine.kernels.rms_norm import Norm

HEADS = 2
CASES = {
    "short": {},
    "a window that has wrapped": {"window": 30, "capacity": 32, "lengths": [70, 0, -1, 29, 12]},
    "a window above the capacity": {"window": 4096},
    "no prompt": {"prompt_lengths": [0, 0, 0], "width": 1},
    "soft cap and sinks": {"softcap": 1.5, "has_sinks": True},
    "split": {
        "size": 96,
        "width": 150,
        "prompt_lengths": [150, 9, 7],
        "capacity": 304,
        "lengths": [303, 0, -1, 65, 1],
    },
    "more queries than a tile": {"group": 7, "prompts": [1, 1, 1, 1, 1]},
}


def example(device, dtype, unused, **settings):
    """The arguments, with `unused` in the slots that no row has; the wanted output; the wanted own keys."""
    usual = {"size": 8, "group": 3, "width": 20, "capacity": 48, "window": None, "softcap": None}
    rows = {"prompts": [2, 0, 2, 0, 0], "prompt_lengths": [20, 9, 3], "lengths": [47, 0, -1, 5, 33]}
    case, generator = usual | rows | settings, torch.Generator().manual_seed(0)
    size, group, width, capacity, window, softcap = (case[name] for name in usual)

    def numbers(*shape):
        return torch.randn(*shape, size, generator=generator).to(dtype).double()

    query, new = numbers(5, HEADS * group, 1), numbers(2, 5, HEADS, 1)
    prompts, own = numbers(2, 3, HEADS, width), torch.full((2, 5, HEADS, capacity, size), unused).double()
    sinks = numbers(HEADS * group)[:, 0].float() if case.get("has_sinks") else None
    for number, length in enumerate(case["prompt_lengths"]):
        prompts[:, number, :, : width - length] = unused
    wanted, after = torch.zeros(5, 1, HEADS * group, size).double(), own.clone()
    for row, (prompt, length) in enumerate(zip(case["prompts"], case["lengths"], strict=True)):
        if length < 0:
            continue
        history = torch.cat([numbers(2, HEADS, length), new[:, row]], 2)
        for token in range(length + 1):
            own[:, row] = after[:, row]
            after[:, row, :, token % capacity] = history[:, :, token]
        seen = torch.cat([prompts[:, prompt, :, width - case["prompt_lengths"][prompt] :], history], 2)
        keys, values = seen[:, :, -(window or seen.shape[2]) :].repeat_interleave(group, 1)
        scores = (query[row] * keys).sum(-1) * 0.3
        weights = (softcap * (scores / softcap).tanh() if softcap else scores).exp()
        total = weights.sum(1) + (0 if sinks is None else sinks.exp())
        wanted[row, 0] = (weights[..., None] * values).sum(1) / total[:, None]
    qkv, cache = (
        [x.to(device, dtype, copy=True) for x in part] for part in ((query, *new), (*prompts, *own))
    )
    groups = Groups.of(np.array(case["prompts"]), np.array(case["prompt_lengths"]), torch.device(device))
    scoring = Scoring(0.3, window, softcap, None if sinks is None else sinks.to(device))
    return (qkv, LayerCache(*cache), groups, torch.tensor(case["lengths"]).to(device), scoring), wanted, after


def assert_right(found, cache, wanted, after, tolerance):
    assert found.dtype == cache.keys.dtype
    torch.testing.assert_close(found.cpu().double(), wanted, atol=tolerance, rtol=tolerance)
    torch.testing.assert_close(torch.stack(cache[2:]).cpu().double(), after, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("emulated", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_in_torch(case, emulated, monkeypatch):
    monkeypatch.setenv("REGRAFT_AS_GPU", str(int(emulated)))
    arguments, *wanted = example("cpu", torch.float32, 99.0, **CASES[case])
    assert decode_attention.supports(*arguments[0]) is emulated
    assert_right(decode_attention.decode_attention(*arguments), arguments[1], *wanted, 1e-5)


@on_a_gpu
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 3e-3)])
def test_the_kernels_read_no_unused_slot_and_give_the_definition(case, dtype, tolerance):
    kernels = pytest.importorskip("regraft.engine.kernels.decode_attention_triton")
    arguments, *wanted = example("cuda", dtype, torch.nan, **CASES[case])
    found = kernels.attend(*arguments, (None, None), None, has_mma=True)
    assert_right(found, arguments[1], *wanted, tolerance)


@on_a_gpu
@pytest.mark.parametrize(
    ("has_norms", "rotates", "size"), [(True, True, 24), (True, False, 8), (False, True, 8)]
)
def test_the_kernels_normalise_and_rotate_as_transformers_does(has_norms, rotates, size):
    from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

    kernels = pytest.importorskip("regraft.engine.kernels.decode_attention_triton")
    (qkv, cache, *rest), (_, own_cache, *_) = (
        example("cuda", torch.float32, 0.0, size=size)[0] for _ in range(2)
    )
    weights, rotation = torch.randn(2, size, device="cuda"), torch.randn(2, 5, 1, size, device="cuda")
    query, key, norms = *qkv[:2], (None, None)
    if has_norms:
        norms = Norm(weights[0], 0.1, 0.0), Norm(weights[1], 0.5, 1.0)
        query, key = (
            torch.rms_norm(query, [size], weights[0], 0.1),
            torch.rms_norm(key, [size], weights[1] + 1, 0.5),
        )
    if rotates:
        query, key = apply_rotary_pos_emb(query, key, *rotation)
    found = kernels.attend(qkv, cache, *rest, norms, list(rotation) if rotates else None, has_mma=True)
    wanted = decode_attention.reference([query, key, qkv[2]], own_cache, *rest)
    torch.testing.assert_close((found, cache.keys), (wanted, own_cache.keys), atol=2e-5, rtol=1e-5)


@compiles
@for_every_gpu
@pytest.mark.parametrize(
    ("dtype", "size", "group"),
    [
        (torch.float16, 128, 4),
        pytest.param(torch.bfloat16, 256, 8, marks=pytest.mark.slow),
        pytest.param(torch.float32, 64, 3, marks=pytest.mark.slow),
    ],
)
def test_compiles(capability, dtype, size, group, tmp_path, monkeypatch):
    kernels = pytest.importorskip("regraft.engine.kernels.decode_attention_triton")
    compiled = compile_launches(monkeypatch, tmp_path, capability)
    arguments, *_ = example("cpu", dtype, 0.0, size=size, group=group, softcap=2.0, has_sinks=True)
    norm, table = Norm(torch.ones(size, dtype=dtype), 1e-6, 0.0), torch.ones(5, 1, size, dtype=dtype)
    kernels.attend(*arguments, (norm, norm), (table, table), has_mma=capability >= 80)
    attend, merge = compiled
    assert max(attend.spilled_bytes, merge.spilled_bytes) <= MOST_SPILLED_BYTES
    assert ("mma" in attend.ptx) == (capability >= 80 and dtype != torch.float32) and "mma" not in merge.ptx
    assert ("cp.async" in attend.ptx) == (
        capability >= 80
    )  # the next tile loads while this one is multiplied
