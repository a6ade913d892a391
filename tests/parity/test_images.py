"""Whole runs with images: stock's run, with each distinct image encoded once a pass."""

import pytest
import torch
import transformers
from PIL import Image
from transformers import TrainerCallback

from parity.checks import held_to, same_run
from parity.vision import with_images
from regraft.engine.probe import images as image_probe
from regraft.engine.probe import live
from regraft.tools.bench.images import with_images as with_large_images
from regraft.trainers.online import images
from regraft.trials import Case, build, differences, measure, train
from regraft.upstream import releases

slow = pytest.mark.slow
raw_images = pytest.mark.skipif(
    not releases.has(releases.BATCH_HOLDS_RAW_IMAGES), reason="this release's batches hold the pixels"
)
SMALL = {"batch": 2, "accumulation": 4, "prompt": (20, 24), "completion": (1, 4), "reward_levels": 100}


def encoded_batches(monkeypatch, model_type):
    """Fills with each call's images, apart from the probe's and the live check's."""
    kind = transformers.MODEL_MAPPING[transformers.CONFIG_MAPPING[model_type]]
    encode, seen = kind.get_image_features, []

    def get_image_features(self, pixel_values, *args, **kwargs):
        grids = args[0] if args else kwargs.get("image_grid_thw")
        parts = pixel_values.split(1 if grids is None else grids.prod(1).tolist())
        seen.append([part.numpy().tobytes() for part in parts])
        return encode(self, pixel_values, *args, **kwargs)

    def unseen(check):
        def checked(*args):
            count, plan = len(seen), check(*args)
            del seen[count:]
            return plan

        return checked

    monkeypatch.setattr(kind, "get_image_features", get_image_features)
    monkeypatch.setattr(image_probe, "_search", unseen(image_probe._search))
    monkeypatch.setattr(live, "check", unseen(live.check))
    return seen


@pytest.mark.sampled(most=1)
@pytest.mark.parametrize(
    ("trainer", "model_type", "counts", "lora"),
    [
        ("dpo", "qwen2_5_vl", (1, 0, 2), False),
        ("kto", "gemma3", (1, 2), True),
        pytest.param("dpo", "llava", (2, 1), True, marks=slow),
        pytest.param("kto", "qwen3_vl", (1, 0, 2), False, marks=slow),
    ],
)
def test_preferences(trainer, model_type, counts, lora, monkeypatch):
    seen = encoded_batches(monkeypatch, model_type)
    _, patched = same_run(with_images(Case(trainer, model_type, lora=lora, accumulation=1, steps=1), counts))
    found = patched.report[trainer].counts
    assert found["computed tokens"] <= 0.75 * found["padded tokens"]
    passes = 2 if trainer == "dpo" else 4
    stock, ours = seen[:passes], seen[passes:]
    assert 2 <= len(ours) <= 3  # KTO's mismatched rows share a pass, or borrow as much as fits
    assert sorted(ours[0]) == sorted(set(stock[0]))
    assert all(len(images) == len(set(images)) for images in ours)


@pytest.mark.parametrize(
    ("model_type", "counts"),
    [
        ("qwen3_vl", (1,)),
        pytest.param("gemma3", (1, 2, 0), marks=slow),
        pytest.param("llava", (2, 1), marks=slow),
    ],
)
def test_a_groups_micro_batches_share_its_image(model_type, counts):
    case = Case("grpo", model_type, **SMALL, steps=1, options={"beta": 0.1})
    _, patched = same_run(with_images(case, counts))
    found = patched.report["grpo"].counts
    assert patched.report["grpo-regroup"].counts["regrouped"] == 1
    assert found["passes shared by micro-batches"] == 2
    assert found["packed"] == 4 + 2  # the reference scores each group at once
    assert found["computed tokens"] < 0.4 * found["padded tokens"]


def test_rows_that_go_back_to_trls_order_take_their_images_along(tmp_path):
    class Clamping(TrainerCallback):
        def on_step_end(self, *_, model, **__):
            for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
                weight.register_hook(lambda gradient: torch.clamp(gradient, -1e-2, 1e-2))

    case = Case("grpo", "qwen2_5_vl", **SMALL | {"accumulation": 2}, options={"steps_per_generation": 4})
    runs = []
    for patched in (False, True):
        run = build(with_images(case, (1, 2)), tmp_path, patched=patched)
        run.trainer.add_callback(Clamping)
        runs.append(measure(run))
    assert differences(*runs) == []
    assert run.report["grpo-regroup"].counts["regrouped"] == 1
    for ours, stocks in zip(*(one.trainer._buffered_inputs for one in runs), strict=True):
        if releases.has(releases.BATCH_HOLDS_RAW_IMAGES):
            assert ours["images"] == stocks["images"]
        else:
            assert all(torch.equal(ours[name], stocks[name]) for name in ("pixel_values", "image_grid_thw"))


@raw_images
@pytest.mark.parametrize("trainer", ["grpo", pytest.param("rloo", marks=slow)])
def test_groups_with_one_question_keep_their_own_images(trainer):
    """Their tokens are equal, and all would fit into one pass."""
    case = Case(trainer, "llava", **SMALL | {"accumulation": 2}, generations=2, steps=1)
    case = with_images(case.with_options(beta=0.1, shuffle_dataset=False))
    _, patched = same_run(case)
    assert "passes shared by micro-batches" not in patched.report[trainer].counts


@pytest.mark.parametrize(
    ("shown", "joined"),
    [("rr rr rb", 2), ("rb br rr", 3), (".. .. .r", 2), ("r. .r ..", 2), ("rr bb rr", 1)],
)
def test_micro_batches_join_only_while_the_first_has_their_images(shown, joined):
    """A word is a micro-batch, and a letter a row with a red image, a blue one or none."""
    colours = {"r": ["red"], "b": ["blue"], ".": []}
    parts = [
        {"images": [[Image.new("RGB", (4, 4), colour) for colour in colours[row]] for row in word]}
        for word in shown.split()
    ]
    assert len(images.with_known_images(parts)) == joined


@raw_images
def test_a_shared_pass_is_dropped_if_the_processor_then_makes_other_pixels(monkeypatch):
    monkeypatch.setenv("REGRAFT_DISABLE", "grpo-regroup")
    case = with_images(Case("grpo", "llava", **SMALL | {"accumulation": 2}, steps=1))
    processor, calls = type(case.arguments["processing_class"].image_processor), []
    process = processor.__call__

    def brighter_each_time(self, images, **options):
        calls.append(None)
        return process(self, images, **options | {"rescale_factor": len(calls) / 255})

    monkeypatch.setattr(processor, "__call__", brighter_each_time)
    stock = train(case, patched=False)
    calls.clear()
    _, patched = held_to(stock, case, "packed", {})
    assert patched.report["grpo"].counts["passes shared by micro-batches"] == 1


@pytest.mark.sampled(most=1)
@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize("completion", [2, pytest.param(60, marks=slow)])
def test_kto_saves_a_quarter_with_large_images_and_no_padding(completion, on_gpu, request):
    if on_gpu:
        request.getfixturevalue("as_gpu")
    case = Case("kto", "llava", batch=2, accumulation=1, prompt=(4, 4), completion=(completion, completion))
    case = with_large_images(case)
    for row in case.rows:
        row["completion"][0]["content"] = [{"type": "text", "text": row["completion"][0]["content"]}]
    _, patched = same_run(case.but(options={"remove_unused_columns": False}))
    found = patched.report["kto"].counts
    assert found["computed tokens"] <= 0.75 * found["padded tokens"]
