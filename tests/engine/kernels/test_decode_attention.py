"""The decode attention kernel against its definition."""

import pytest
import torch

import tiny
from engine.kernels.triton_tests import compiles, on_a_gpu
from regraft.engine.kernels import decode_attention

CAPACITY = 144


def by_definition(query, keys, values, firsts):
    """`keys` and `values` have every column so far. [rows, 1, heads, size]."""
    is_seen = torch.arange(keys.shape[2], device=keys.device) >= firsts[:, None, None, None]
    states = (x.double() for x in (query, keys, values))
    output = torch.nn.functional.scaled_dot_product_attention(*states, is_seen, scale=0.2, enable_gqa=True)
    return output.transpose(1, 2)


def history(size, columns, device):
    generator = torch.Generator().manual_seed(0)
    return (torch.randn(4, heads, columns, size, generator=generator).to(device) for heads in (6, 2, 2))


def buffer_before(column, states, dtype, capacity=CAPACITY):
    buffer, kept = states.new_zeros(4, 2, capacity, states.shape[3]), torch.arange(column)[-capacity:]
    return buffer.index_copy_(2, (kept % capacity).to(states.device), states[:, :, kept]).to(dtype)


@on_a_gpu
@pytest.mark.parametrize(
    ("column", "size", "capacity", "parts"),
    [(140, 8, CAPACITY, 1), (200, 96, CAPACITY, 1), (1400, 24, 1296, 5)],
    ids=["fits", "wraps", "is split"],
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 2e-3)])
def test_kernel(column, size, capacity, parts, dtype, tolerance):
    pytest.importorskip("triton")
    from regraft.engine.kernels import decode_attention_triton as kernels

    assert kernels.parts_for(8, capacity) == parts
    queries, keys, values = history(size, column + 1, "cuda")
    buffers = [buffer_before(column, states, dtype, capacity) for states in (keys, values)]
    new = tuple(states[:, :, column:] for states in (queries, keys, values))
    firsts = column - torch.tensor([0, 3, capacity - 5, -1], device="cuda")
    found = decode_attention.attend(new, buffers, firsts, firsts[:1], 0.2)
    assert found.dtype == dtype and found.isfinite().all()
    tiny.assert_near(found[:3], by_definition(new[0], keys, values, firsts)[:3], tolerance)
    for buffer, states in zip(buffers, (keys, values), strict=True):
        assert torch.equal(buffer, buffer_before(column + 1, states, dtype, capacity))
    if parts > 1:
        assert [kernels.parts_for(8, capacity) for capacity in decode_attention._CHECKED_CAPACITIES] == [1, 4]
        decode_attention._self_check(torch.device("cuda"), dtype, 3, size)


@compiles
@pytest.mark.parametrize("split", [False, True])
def test_compiles_for_an_h100(tmp_path, monkeypatch, split):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from regraft.engine.kernels import decode_attention_triton as kernels

    def compiled(kernel, pointers, numbers, constants):
        types = [*pointers, *numbers, *["constexpr"] * len(constants)]
        aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(pointers))}
        signature = dict(zip(kernel.arg_names, types, strict=True))
        source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
        return triton.compile(source, GPUTarget("cuda", 90, 32), {"num_stages": kernels.STAGES})

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    constants = kernels.constants(4, 128, torch.bfloat16) | {"SPLIT": split}
    pointers = [*["*bf16"] * 5, "*i64", "*i64", "*fp32" if split else "*bf16"]
    forward = compiled(kernels.attend_kernel, pointers, ["i32", "i32", "fp32"], constants)
    assert "mma" in forward.asm["ptx"] and forward.metadata.shared <= 48 * 1024
    if split:
        shapes = {"SIZE": 128, "WIDTH": 128, "PARTS": 32}
        assert compiled(kernels.merge_kernel, ["*fp32", "*bf16"], ["i32"], shapes).asm["cubin"]
