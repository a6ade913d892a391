"""Decoding's attention kernel, on a GPU or else under Triton's interpreter, and its stand-in."""

import os
import subprocess
import sys

import pytest
import torch

import tiny
from regraft.engine.devices import recording
from regraft.engine.generation import step_attention

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
ROOM = 144


def by_definition(query, keys, values, firsts):
    """`keys` and `values` have every column so far. [rows, 1, heads, size]."""
    is_seen = torch.arange(keys.shape[2], device=keys.device) >= firsts[:, None, None, None]
    states = (x.double() for x in (query, keys, values))
    output = torch.nn.functional.scaled_dot_product_attention(*states, is_seen, scale=0.2, enable_gqa=True)
    return output.transpose(1, 2)


def history(size, columns, device):
    generator = torch.Generator().manual_seed(0)
    return (torch.randn(4, heads, columns, size, generator=generator).to(device) for heads in (6, 2, 2))


def buffer_before(column, states, dtype, room=ROOM):
    buffer, kept = states.new_zeros(4, 2, room, states.shape[3]), torch.arange(column)[-room:]
    return buffer.index_copy_(2, (kept % room).to(states.device), states[:, :, kept]).to(dtype)


@pytest.mark.skipif(INTERPRETED or DEVICE == "cuda", reason="the kernel runs in this process")
def test_under_the_interpreter():
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"{__file__}::test_kernel"]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout


@pytest.mark.skipif(not INTERPRETED and DEVICE == "cpu", reason="test_under_the_interpreter runs these")
@pytest.mark.parametrize(
    ("column", "size", "room", "parts"),
    [(140, 8, ROOM, 1), (200, 96, ROOM, 1), (1400, 24, 1296, 5)],
    ids=["fits", "wraps", "is split"],
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 2e-3)])
def test_kernel(column, size, room, parts, dtype, tolerance):
    from regraft.engine.generation import step_kernel

    assert step_kernel.parts_for(8, room) == parts
    queries, keys, values = history(size, column + 1, DEVICE)
    buffers = [buffer_before(column, states, dtype, room) for states in (keys, values)]
    new = tuple(states[:, :, column:] for states in (queries, keys, values))
    firsts = column - torch.tensor([0, 3, room - 5, -1], device=DEVICE)
    found = step_attention.attend(new, buffers, firsts, firsts[:1], 0.2)
    assert found.dtype == dtype and found.isfinite().all()
    tiny.assert_near(found[:3], by_definition(new[0], keys, values, firsts)[:3], tolerance)
    for buffer, states in zip(buffers, (keys, values), strict=True):
        assert torch.equal(buffer, buffer_before(column + 1, states, dtype, room))
    if parts > 1:
        assert [step_kernel.parts_for(8, room) for room in step_attention._CHECKED_ROOMS] == [1, 4]
        step_attention._self_check(torch.device(DEVICE), dtype, 3, size)


@pytest.mark.skipif(INTERPRETED, reason="the interpreter compiles nothing")
@pytest.mark.parametrize("split", [False, True])
def test_compiles_for_an_h100(tmp_path, monkeypatch, split):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from regraft.engine.generation import step_kernel

    def compiled(kernel, pointers, numbers, constants):
        types = [*pointers, *numbers, *["constexpr"] * len(constants)]
        aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(pointers))}
        signature = dict(zip(kernel.arg_names, types, strict=True))
        source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
        return triton.compile(source, GPUTarget("cuda", 90, 32), {"num_stages": step_kernel.STAGES})

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    constants = step_kernel.constants(4, 128, torch.bfloat16) | {"SPLIT": split}
    pointers = [*["*bf16"] * 5, "*i64", "*i64", "*fp32" if split else "*bf16"]
    forward = compiled(step_kernel.forward, pointers, ["i32", "i32", "fp32"], constants)
    assert "mma" in forward.asm["ptx"] and forward.metadata.shared <= 48 * 1024
    if split:
        shapes = {"SIZE": 128, "WIDTH": 128, "PARTS": 32}
        assert compiled(step_kernel.merge, ["*fp32", "*bf16"], ["i32"], shapes).asm["cubin"]


def test_the_stand_ins_replay_follows_the_rows_and_the_column(as_gpu):
    queries, keys, values = history(8, 170, "cpu")
    buffers = [buffer_before(120, states, torch.float32) for states in (keys, values)]
    new = tuple(states[:, :, 120:121].clone() for states in (queries, keys, values))
    column, firsts, ends = (
        torch.tensor([120]),
        torch.tensor([30, 50, 100, 120]),
        torch.tensor([150, 125, 170, 135]),
    )
    recorded, _ = recording.record(lambda: step_attention.attend(new, buffers, firsts, column, 0.2), tiny.CPU)
    for now in range(121, 170):
        for place, states in zip(new, (queries, keys, values), strict=True):
            place.copy_(states[:, :, now : now + 1])
        column.fill_(now)
        firsts.masked_fill_(ends <= now, now + 1)
        found, seen = recorded.replay(), slice(now + 1)
        wanted = by_definition(new[0], keys[:, :, seen], values[:, :, seen], firsts)
        tiny.assert_near(found[ends > now], wanted[ends > now])
        assert found.isfinite().all()
