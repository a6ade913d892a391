"""The `images` workload: a LLaVA with random weights, and a random image in each prompt."""

import random

import transformers

from regraft.trials import Case
from regraft.trials.data import make_rows, make_tokenizer

MODEL_TYPE = "llava"
PATCH = 14
_TEMPLATE = (
    "{% for message in messages %} {{ message.role }}{% for part in message.content %} "
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<eos>{% endfor %} assistant"
)


def with_images(case: Case, side: int = 16 * PATCH, encoder_layers: int | None = None) -> Case:
    """The vision encoder is half as wide as the language model, and by default half as deep."""
    from PIL import Image

    words, draw = case.vocabulary - 1, random.Random(case.seed)
    tokenizer = make_tokenizer(words)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    without_torchvision = getattr(transformers, "CLIPImageProcessorPil", None)
    resizing = (without_torchvision or transformers.CLIPImageProcessor)(
        size={"shortest_edge": side}, crop_size=side
    )
    processor = transformers.LlavaProcessor(
        resizing, tokenizer, PATCH, "default", chat_template=_TEMPLATE, num_additional_image_tokens=1
    )
    encoder = {"model_type": "clip_vision_model", "image_size": side, "patch_size": PATCH}
    encoder |= {"hidden_size": case.hidden // 2, "intermediate_size": 2 * case.hidden}
    encoder |= {"num_hidden_layers": encoder_layers or max(2, case.layers // 2), "num_attention_heads": 2}
    count = case.batch * case.accumulation * case.steps
    rows = make_rows(case.but(chat=True, vocabulary=words), count, case.seed)
    for row in rows:
        [turn] = row["prompt"]
        turn["content"] = [{"type": "image", "text": None}, {"type": "text", "text": turn["content"]}]
        row["image"] = Image.frombytes("RGB", (side, side), draw.randbytes(3 * side**2))
    traits = {"vision_config": encoder, "text_config": dict(case.traits), "image_token_index": words}
    case = case.but(traits=traits, rows=rows, arguments={"processing_class": processor})
    return case.with_options(generation_kwargs={"suppress_tokens": [words]})
