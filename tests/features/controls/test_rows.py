"""Rows of different batches, put together again."""

import pytest
import torch
from packaging.version import Version

from features.controls.oracle import RELEASE, error
from features.guards.images import seeing
from regraft.features.controls import rows
from regraft.trials import build, measure, train

CPU = torch.device("cpu")
holds_pixels = pytest.mark.skipif(
    not Version("0.24") <= RELEASE < Version("1.21"),
    reason="on this release every row has one image, or the batch holds raw images",
)


def batch_of(prompt, completion, **more):
    prompt, completion = torch.tensor([prompt]), torch.tensor([completion])
    masks = {"prompt_mask": (prompt != 0).long(), "completion_mask": (completion != 0).long()}
    return {"prompt_ids": prompt, "completion_ids": completion, **masks} | {
        name: torch.tensor([value]) for name, value in more.items()
    }


def test_each_entry_is_padded_on_its_own_side_with_its_own_value():
    one = batch_of([0, 0, 5], [6, 7], token_type_ids=[0, 0, 1, 2, 2], importance_sampling_ratio=[2.0, 3.0])
    other = batch_of([8, 9], [4, 0, 0], token_type_ids=[1, 1, 2, 0, 0], importance_sampling_ratio=[4.0, 1, 1])
    one["sampling_mask"], other["sampling_mask"] = torch.tensor([[[6], [7]]]), torch.tensor([[[4, 3]] * 3])
    joined = rows.join(rows.split(one) + rows.split(other), pad_token=99, multiple_of=1, device=CPU)
    assert {name: value.tolist() for name, value in joined.items()} == {
        "prompt_ids": [[99, 5], [8, 9]],
        "prompt_mask": [[0, 1], [1, 1]],
        "completion_ids": [[6, 7], [4, 99]],
        "completion_mask": [[1, 1], [1, 0]],
        "token_type_ids": [[0, 1, 2, 2], [1, 1, 2, 0]],
        "importance_sampling_ratio": [[2, 3], [4, 1]],
        "sampling_mask": [[[6, -1], [7, -1]], [[4, 3], [-1, -1]]],
    }


def test_a_ratio_for_the_whole_sequence_stays_one_column():
    batch = batch_of([5], [6, 7, 8], importance_sampling_ratio=[2.0])
    joined = rows.join(rows.split(batch), pad_token=0, multiple_of=4, device=CPU)
    assert (joined["importance_sampling_ratio"].tolist(), joined["completion_ids"].shape) == ([[2.0]], (1, 4))


def test_a_row_from_a_batch_without_environment_tokens_is_all_the_models():
    mixed = rows.split(batch_of([5], [6, 7])) + rows.split(batch_of([5], [6, 7], tool_mask=[0, 1]))
    assert rows.join(mixed, pad_token=0, multiple_of=1, device=CPU)["tool_mask"].tolist() == [[1, 1], [0, 1]]


def test_raw_images_stay_with_their_rows_and_other_rows_have_none():
    seen = batch_of([5, 5], [6]) | {"images": [["a.png", "b.png"]]}
    joined = rows.join(rows.split(batch_of([4], [6])) + rows.split(seen), 0, multiple_of=1, device=CPU)
    assert joined["images"] == [[], ["a.png", "b.png"]]


@holds_pixels
def test_a_row_from_a_batch_without_images_has_none():
    seen = batch_of([5, 5], [6], mm_token_type_ids=[1, 1, 0], image_grid_thw=[1, 2, 1])
    seen |= {"pixel_values": torch.ones(2, 3), "num_images": [1]}
    joined = rows.join(
        rows.split(batch_of([4], [6])) + rows.split(seen), pad_token=0, multiple_of=1, device=CPU
    )
    assert (joined["num_images"], joined["image_grid_thw"].tolist()) == ([0, 1], [[1, 2, 1]])
    assert joined["pixel_values"].equal(seen["pixel_values"])
    assert joined["mm_token_type_ids"].tolist() == [[0, 0, 0], [1, 1, 0]]


@holds_pixels
def test_images_with_different_numbers_of_tiles_are_padded():
    batches = [batch_of([5], [6], pixel_values=tiles) | {"num_images": [1]} for tiles in ([1.0], [2.0, 3.0])]
    joined = rows.join([*rows.split(batches[0]), *rows.split(batches[1])], 0, multiple_of=1, device=CPU)
    assert joined["pixel_values"].tolist() == [[1, 0], [2, 3]]


def test_unlike_rows_are_refused():
    unlike = rows.split(batch_of([5], [6])) + rows.split(batch_of([5], [6], sampling_per_token_logps=[-1.0]))
    with pytest.raises(ValueError, match="only some have sampling_per_token_logps"):
        rows.join(unlike, pad_token=0, multiple_of=1, device=CPU)


@pytest.mark.skipif(Version("0.22") > RELEASE, reason="this release does not train on such images")
def test_images_stay_with_their_rows():
    case = seeing(steps=2, beta=0.1)
    stock, mixed = train(case, patched=False), train(case.with_options(replay_buffer_size=4), patched=True)
    assert mixed.completions == stock.completions
    assert error(mixed.update, stock.update) < 1e-3


@pytest.mark.skipif(Version("0.22") > RELEASE, reason="this release does not train on such images")
def test_a_checkpoint_keeps_the_images_of_its_rollouts(tmp_path):
    case = seeing(
        steps=2, async_grpo_prefetch=True, replay_buffer_size=2, save_strategy="steps", save_steps=1
    )
    whole = measure(build(case, tmp_path, patched=True))
    resumed = build(case, tmp_path / "resumed", patched=True)
    measure(resumed, resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    assert resumed.completions == []  # its one batch came from the checkpoint
    assert error(resumed.update, whole.update) < 1e-3
