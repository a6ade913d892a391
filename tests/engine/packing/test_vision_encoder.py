import dataclasses
import random

import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText

from parity.vision import traits_and_processor
from regraft.engine.attention.bidirectional import Bidirectional, BidirectionalRule
from regraft.engine.kernels.logprobs import Request
from regraft.engine.probe import images as image_probe
from regraft.engine.probe import planner
from regraft.engine.scoring import scorer
from regraft.engine.scoring.batch import Batch
from regraft.trials import Case
from regraft.trials.models import small_config
from tiny import CPU, assert_near

SIZES = {"A": (8, 16), "B": (8, 16), "C": (16, 12)}
# Capitals are images. A's rows share it; B's row has the same tokens; the fourth shows A in another place.
ROWS = ("t10 A t11 t12", "t10 A t11 t12", "t10 B t11 t12", "t13 t14 C t15 A t16", "t10 t17 t18")


def seeing(kind, attention=None, **text):
    case = Case("dpo", kind)
    traits, processor = traits_and_processor(case)
    traits["text_config"] = traits.get("text_config", {}) | text
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(
        small_config(kind, case, traits), attn_implementation=attention
    )
    for weight in model.parameters():  # Gemma's projector starts at zero
        weight.data += 0.1 * torch.randn_like(weight)
    return model, processor


def with_batch_norm():
    model, processor = seeing("llava")
    embeddings = next(part for part in model.modules() if hasattr(part, "patch_embedding"))
    convolution = embeddings.patch_embedding
    embeddings.patch_embedding = torch.nn.Sequential(
        convolution, torch.nn.BatchNorm2d(convolution.out_channels)
    )
    embeddings.patch_embedding.weight = convolution.weight  # CLIP reads its type
    return model, processor


def batch_of(processor, rows=ROWS, answers=("t20 t21 t22", "t23 t24", "t20 t21", "t25", "t26 t27"), **more):
    def part(word):
        return {"type": "image"} if word in SIZES else {"type": "text", "text": word}

    def image(name):
        return Image.frombytes(
            "RGB", SIZES[name], random.Random(name).randbytes(3 * SIZES[name][0] * SIZES[name][1])
        )

    chats = [[{"role": "user", "content": [part(word) for word in row.split()]}] for row in rows]
    images = [[image(word) for word in row.split() if word in SIZES] for row in rows]
    texts = processor.apply_chat_template(chats, add_generation_prompt=True)
    inputs = dict(
        processor(text=texts, images=images if any(images) else None, padding=True, return_tensors="pt")
    )
    ends = processor.tokenizer(
        list(answers[: len(rows)]), padding=True, padding_side="right", return_tensors="pt"
    )
    for name in inputs.keys() & {"input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids"}:
        inputs[name] = torch.cat([inputs[name], ends.get(name, 0 * ends["input_ids"])], dim=1)
    ids, mask = inputs.pop("input_ids"), inputs.pop("attention_mask")
    scored = mask.bool()
    scored[:, : -ends["input_ids"].shape[1]] = False
    return Batch(ids, mask, scored, inputs, **more)


def own_log_probs(model, batch):
    logits = model(
        input_ids=batch.input_ids, attention_mask=batch.attention_mask, use_cache=False, **batch.media
    ).logits
    return (
        logits[:, :-1].log_softmax(-1).gather(2, batch.input_ids[:, 1:, None])[..., 0] * batch.scored[:, 1:]
    )


def gradient(model, log_probs, weights=(-1, 1, 2, 3, 4)):
    model.zero_grad()
    (log_probs.sum(1) * torch.tensor(weights[: len(log_probs)])).sum().backward()
    return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


def assert_same_gradients(found, wanted):
    assert found.keys() == wanted.keys()
    for names in (
        [name for name in found if "vis" in name],
        list(found),
    ):  # the vision encoder's are the smaller
        if names:
            assert_near(*(torch.cat([of[name].flatten() for name in names]) for of in (found, wanted)), 1e-4)


def held_to_its_own(model, batch, tier="packed"):
    plan, batch = image_probe.prepare(model, planner.plan_for(model, CPU), batch)
    scores, own = scorer.score(model, plan, batch, Request()), own_log_probs(model, batch)
    assert scores.tier == tier, scores.reason
    assert_near(scores["log_probs"], own)
    assert_same_gradients(gradient(model, scores["log_probs"]), gradient(model, own))
    return plan, scores


def encoded(model):
    """Fills with the pixels that each pass gives to the vision encoder."""
    seen, encode = [], model.model.get_image_features

    def counting(*args, **kwargs):
        seen.append(args[0] if args else kwargs["pixel_values"])
        return encode(*args, **kwargs)

    model.model.get_image_features = counting
    return seen


@pytest.mark.parametrize(
    ("kind", "has_mrope", "bidirectional", "as_gpu"),
    [
        ("llava", False, None, "0"),
        ("gemma3", False, BidirectionalRule(), "0"),
        ("gemma3", False, BidirectionalRule(), "1"),
        ("qwen2_5_vl", True, None, "0"),
        ("qwen3_vl", True, None, "1"),
        ("qwen3_5", True, None, "0"),
    ],
)
def test_each_distinct_image_is_encoded_once(kind, has_mrope, bidirectional, as_gpu, monkeypatch):
    monkeypatch.setenv("REGRAFT_AS_GPU", as_gpu)
    model, processor = seeing(kind)
    model.train().gradient_checkpointing_enable({"use_reentrant": as_gpu == "0"})
    batch, seen = batch_of(processor), encoded(model)
    plan, scores = held_to_its_own(model, batch)
    assert (plan.media.has_mrope, plan.media.bidirectional) == (has_mrope, bidirectional)
    assert torch.equal(seen[-2], batch_of(processor, ["A B C"]).media["pixel_values"])
    assert scores.tokens < 0.75 * batch.attention_mask.sum()


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_an_image_longer_than_the_window_is_tried_by_itself(attention):
    model, processor = seeing("gemma3", attention, sliding_window=6)
    plan, _ = held_to_its_own(model, batch_of(processor))
    assert plan.media.bidirectional is not None


@pytest.mark.parametrize(("attention", "as_gpu"), [("sdpa", "1"), ("eager", "0")])
def test_where_packing_frees_little_bidirectional_attention_keeps_only_its_inputs(
    attention, as_gpu, monkeypatch
):
    monkeypatch.setenv("REGRAFT_AS_GPU", as_gpu)
    model, processor = seeing("gemma3", attention)
    batch = batch_of(processor, ["t10 A t11", "t12 B t13"])
    held_to_its_own(model.train(), batch)
    kept, attend = [], Bidirectional.__call__

    def watched(self, backend, *arguments):
        def keep(tensor):
            if tensor.is_floating_point() and tensor.numel():
                kept.append(any(tensor is given for given in arguments))
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            return attend(self, backend, *arguments)

    monkeypatch.setattr(Bidirectional, "__call__", watched)
    scorer.score(model, *image_probe.prepare(model, planner.plan_for(model, CPU), batch), Request())
    assert kept and all(kept)


def test_rows_with_several_images_are_tried_only_once_a_batch_has_them(monkeypatch):
    model, processor = seeing("gemma3")
    tried, sample = [], image_probe._sample
    monkeypatch.setattr(image_probe, "_sample", lambda *a: tried.append(sample(*a)) or tried[-1])
    for rows in (ROWS[:3], ROWS[1:3], ROWS):
        held_to_its_own(model, batch_of(processor, rows))
    assert [len(batch.media["pixel_values"]) for batch, _ in tried] == [3, 4]


def test_without_token_types_an_image_is_causal():
    model, processor = seeing("gemma3")
    batch = batch_of(processor)
    assert held_to_its_own(model, batch)[0].media.bidirectional is not None
    del batch.media["token_type_ids"]
    assert held_to_its_own(model, batch)[0].media.bidirectional is None


@pytest.mark.parametrize("kind", ["gemma3", "qwen3_vl"])
def test_text_with_token_types_is_packed(kind):
    model, processor = seeing(kind)
    batch = batch_of(processor, ["t10 t11 t12", "t10 t11 t12", "t13"])
    assert [name for name in batch.media if "token_type_ids" in name]
    held_to_its_own(model, batch)


@pytest.mark.parametrize("kind", ["gemma3", "qwen3_vl"])
def test_reused_prompts_need_no_encoder_and_only_the_same_images_are_reused(kind):
    model, processor = seeing(kind)
    first, seen = batch_of(processor, ROWS[:3], stock_tokens=10**4), encoded(model)
    second = batch_of(processor, ROWS[:3], ("t30", "t31 t32", "t33"))
    others = batch_of(processor, ["t10 B t11 t12", "t10 B t11 t12", "t10 A t11 t12"])
    second.media["pixel_values"] = first.media["pixel_values"]
    with torch.no_grad():
        plan = planner.plan_for(model, CPU)
        cache = scorer.score(
            model, *image_probe.prepare(model, plan, first), Request(), cache_prefixes=True
        ).prefix_cache
        for batch, passes in ((second, 0), (others, 1)):
            seen.clear()
            scores = scorer.score(model, *image_probe.prepare(model, plan, batch), Request(), reuse=cache)
            assert len(seen) == passes
            assert_near(scores["log_probs"], own_log_probs(model, batch))


@pytest.mark.parametrize("kind", ["gemma3", "qwen3_vl"])
def test_an_encoder_that_only_idle_rows_need_gets_a_gradient_of_zeros(kind):
    model, processor = seeing(kind)
    batch = batch_of(processor, no_grad_rows=torch.tensor([True, True, True, True, False]))
    scores = scorer.score(model, *image_probe.prepare(model, planner.plan_for(model, CPU), batch), Request())
    own, weights = own_log_probs(model, batch), (0, 0, 0, 0, 1)
    assert scores.no_grad_rows == 4
    assert_near(scores["log_probs"], own)
    found, wanted = gradient(model, scores["log_probs"], weights), gradient(model, own, weights)
    assert found.keys() == wanted.keys()
    assert not any(found[name].any() for name in found if "vis" in name)


def test_a_model_that_counts_positions_in_a_way_of_its_own_keeps_its_rows():
    model, processor = seeing("llava")
    forward = model.model.forward

    def skipping_images(input_ids, position_ids=None, **inputs):
        if position_ids is None:
            position_ids = (input_ids != model.config.image_token_id).cumsum(1)
        return forward(input_ids=input_ids, position_ids=position_ids, **inputs)

    model.model.__class__ = type("Own", (type(model.model),), {"forward": staticmethod(skipping_images)})
    _, scores = held_to_its_own(model, batch_of(processor), tier="rows")
    assert scores.reason == "when packed with images, its log-probs would differ from the model's own"


def test_half_precision_finds_the_same_treatment():
    for kind in ("gemma3", "qwen2_5_vl"):
        model, processor = seeing(kind)
        batch = batch_of(processor)
        exact = image_probe.prepare(model, planner.plan_for(model, CPU), batch)[0].media
        model.to(torch.bfloat16)
        batch = dataclasses.replace(
            batch, media=batch.media | {"pixel_values": batch.media["pixel_values"].bfloat16()}
        )
        assert image_probe.prepare(model, planner.plan_for(model, CPU), batch)[0].media == exact


def test_images_are_not_packed_while_a_batch_norm_is_training():
    model, processor = with_batch_norm()
    held_to_its_own(model.eval(), batch_of(processor))
    _, scores = held_to_its_own(model.train(), batch_of(processor), "rows")
    assert "batch norms" in scores.reason
