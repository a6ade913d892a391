"""Rollouts of hybrids and with images, against the model's own `generate`."""

from unittest import mock

import pytest
import torch
from transformers import GenerationConfig

import tiny
from engine.generation.test_graphs import (
    FIRST,
    WIDTH,
    fail_to_capture,
    freeze_the_position,
    inputs,
    ours,
    said,
    same_as_stock,
)
from engine.packing.test_recurrent import HYBRIDS
from engine.packing.test_vision_encoder import ROWS, batch_of, seeing, with_batch_norm
from regraft.engine.generation import decode
from regraft.engine.generation.recurrent_state import RecurrentState
from regraft.engine.generation.step import DecodeStep
from regraft.engine.packing import vision_encoder

ENDS = list(range(1, 7))


def hybrid(kind, **more):
    return tiny.model(kind, **HYBRIDS[kind], **more)


def shown(processor, rows=ROWS, **settings):
    batch = batch_of(processor, rows, answers=["t20"] * len(rows))
    defaults = {
        "max_new_tokens": 30,
        "do_sample": True,
        "eos_token_id": list(range(1, 5)),
        "pad_token_id": 0,
    }
    config = GenerationConfig(**defaults | settings)
    return {
        "input_ids": batch.input_ids,
        "attention_mask": batch.attention_mask,
        "generation_config": config,
    } | batch.media


@pytest.mark.sampled(most=2)
@pytest.mark.parametrize("kind", ["lfm2", "qwen3_5_text", "mamba", "falcon_h1"])
def test_a_hybrid_prefills_each_prompt_once_and_is_replayed(kind, as_gpu):
    counts = same_as_stock(hybrid(kind))
    assert (counts["replayed steps"], said()) == (FIRST, "")
    assert counts["computed tokens"] <= 2 * WIDTH + 8 * 29


@pytest.mark.parametrize(("kind", "lora"), [("qwen3_5_text", {}), ("mamba2", None)])
def test_on_a_cpu_a_hybrids_ended_rows_are_not_computed(kind, lora, monkeypatch):
    monkeypatch.delenv("REGRAFT_AS_GPU", raising=False)
    model, arguments = hybrid(kind, lora=lora), inputs(max_new_tokens=14, eos_token_id=ENDS)
    tokens = same_as_stock(model, arguments)["computed tokens"]
    ended = torch.isin(ours(model, arguments)[:, WIDTH:], torch.tensor(ENDS)).cumsum(1) > 0
    assert 0 < ended[:, -2].sum() < len(ended)
    assert tokens == 2 * WIDTH + (~ended[:, :-1]).sum()


def test_ended_rows_leave_the_states_when_the_cache_grows(as_gpu, monkeypatch):
    monkeypatch.setattr(decode.DecodeLoop, "_next_capacity", lambda _, needed: needed + 20)
    kept, keep = [], RecurrentState.keep_rows
    monkeypatch.setattr(RecurrentState, "keep_rows", lambda *a: kept.append(len(a[1])) or keep(*a))
    assert same_as_stock(hybrid("lfm2", lora={}), inputs(max_new_tokens=70))["recordings"] >= 3
    assert min(kept) < 8


@pytest.mark.parametrize("spoil", [freeze_the_position, fail_to_capture])
def test_a_broken_graph_does_not_advance_the_states(spoil, as_gpu, monkeypatch):
    spoil(monkeypatch)
    assert "replayed steps" not in same_as_stock(hybrid("lfm2")) and "without CUDA graphs" in said()


@pytest.mark.gpu
def test_nothing_is_captured_under_a_pluggable_allocator(monkeypatch):
    """It has no pool that keeps a graph's memory from other tensors, and no figures for a hybrid's copies."""
    monkeypatch.setattr(torch._C, "_cuda_getAllocatorBackend", lambda: "pluggable")
    monkeypatch.setattr(torch._C, "_cuda_memoryStats", mock.Mock(side_effect=RuntimeError))
    arguments = {
        name: value.cuda() if torch.is_tensor(value) else value
        for name, value in inputs(max_new_tokens=20).items()
    }
    counts = same_as_stock(hybrid("lfm2").cuda(), arguments)
    assert counts["packed"] and "recordings" not in counts and "pluggable allocator" in said()


def test_a_hybrid_that_checkpoints_generates_as_stock_and_says_why():
    model = hybrid("lfm2").train()
    model.gradient_checkpointing_enable()
    assert "packed" not in same_as_stock(model, inputs(max_new_tokens=3, use_cache=False))
    assert "gradient checkpointing turns off" in said()


def count_encoded(model, monkeypatch):
    """The number of images in each call of the vision encoder."""
    counts = []
    encoder = next(part for name, part in model.base_model.named_children() if "vis" in name)
    forward = type(encoder).forward

    def counting(self, *args, **kwargs):
        counts.append(len(kwargs.get("grid_thw", kwargs.get("pixel_values", args and args[0]))))
        return forward(self, *args, **kwargs)

    monkeypatch.setattr(type(encoder), "forward", counting)
    return counts


@pytest.mark.sampled(most=2)
@pytest.mark.parametrize(
    ("kind", "gpu"), [("qwen2_5_vl", "1"), ("qwen3_vl", "0"), ("gemma3", "1"), ("llava", "0")]
)
def test_an_image_is_encoded_once_for_all_rows_that_show_it(kind, gpu, monkeypatch):
    monkeypatch.setenv("REGRAFT_AS_GPU", gpu)
    model, processor = seeing(kind)
    arguments = shown(processor)
    counts = same_as_stock(model.train(), arguments)
    assert counts["packed"] and not said() and bool(counts["replayed steps"]) == (gpu == "1")
    assert counts["computed tokens"] <= 4 * arguments["input_ids"].shape[1] + 5 * 29
    encoded = count_encoded(model, monkeypatch)
    ours(model, arguments)
    assert encoded == [3]
    assert same_as_stock(model, shown(processor, ROWS[:2] * 2, max_new_tokens=4))["packed"]


def test_text_with_token_types_is_packed_and_replayed(as_gpu):
    model, processor = seeing("gemma3")
    arguments = shown(processor, ["t10 t11 t12", "t10 t11 t13 t14"] * 2, min_new_tokens=30)
    assert "token_type_ids" in arguments
    counts = same_as_stock(model.train(), arguments)
    assert (counts["replayed steps"], said()) == (FIRST, "")
    assert counts["computed tokens"] - 4 * 29 < arguments["attention_mask"][:2].sum()


def test_positions_that_a_step_would_get_wrong_are_found_by_the_probe(monkeypatch):
    model, processor = seeing("qwen2_5_vl")
    init = DecodeStep.__init__
    monkeypatch.setattr(
        DecodeStep, "__init__", lambda s, *a: init(s, *a) or vars(s).update(shifts=None, _shifts=None)
    )
    assert "packed" not in same_as_stock(model, shown(processor, max_new_tokens=3))
    assert "with images or token types, its logits would differ" in said()


def test_the_probe_is_made_again_when_different_prompts_first_share_an_image(monkeypatch):
    model, processor = seeing("llava")
    spread = vision_encoder._Spread._spread
    monkeypatch.setattr(vision_encoder._Spread, "_spread", lambda *a: spread(*a).flip(0))
    assert same_as_stock(model, shown(processor, ROWS[:3], max_new_tokens=3))["packed"] and not said()
    same_as_stock(model, shown(processor, ["t10 A t11", "t12 A t11"], max_new_tokens=3))
    assert "its logits would differ" in said()


def test_a_vision_encoder_whose_batch_norm_is_training_generates_as_stock():
    model, processor = with_batch_norm()
    assert "packed" not in same_as_stock(model.train(), shown(processor, max_new_tokens=3))
    assert "batch norms" in said()
