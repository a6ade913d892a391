"""A tiny LLaVA-NeXT with random images. It needs `image_sizes` as well as the pixels."""

import random

import transformers
from PIL import Image

from regraft.trials.data import make_rows, make_tokenizer

_SIDE, _PATCH = 8, 4
_GRIDS = [[8, 16], [16, 8]]
_TEMPLATE = (
    "{% for message in messages %} {{ message.role }}"
    "{% if message.content is string %} {{ message.content }}{% else %}"
    "{% for part in message.content %} {{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %}<eos>{% endfor %}{% if add_generation_prompt %} assistant{% endif %}"
)


def with_images(case):
    image_token = case.vocabulary - 1
    tokenizer = make_tokenizer(image_token)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    without_torchvision = getattr(transformers, "LlavaNextImageProcessorPil", None)
    images = (without_torchvision or transformers.LlavaNextImageProcessor)(
        size={"shortest_edge": _SIDE}, crop_size=_SIDE, image_grid_pinpoints=_GRIDS
    )
    processor = transformers.LlavaNextProcessor(
        images, tokenizer, _PATCH, "default", chat_template=_TEMPLATE, num_additional_image_tokens=1
    )
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    traits = {
        "vision_config": tower
        | {"model_type": "clip_vision_model", "image_size": _SIDE, "patch_size": _PATCH},
        "image_token_index": image_token,
        "image_grid_pinpoints": _GRIDS,
    }
    draw = random.Random(case.seed)
    rows = make_rows(case.but(chat=True, vocabulary=image_token), case.batch * case.steps, case.seed)
    for row in rows:
        size = draw.choice([(8, 16), (16, 8), (16, 6)])
        image = Image.frombytes("RGB", size, draw.randbytes(3 * size[0] * size[1]))
        for column in row.keys() - {"label"}:
            parts = [{"type": "image", "text": None}] if column == "prompt" else []
            row[column][0]["content"] = [*parts, {"type": "text", "text": row[column][0]["content"]}]
        row |= {"image": image} if case.trainer == "grpo" else {"images": [image]}
    options = {"generation_kwargs": {"suppress_tokens": [image_token]}} if case.trainer == "grpo" else {}
    options["remove_unused_columns"] = False  # or old DPO drops the pixels
    return case.but(traits=traits, rows=rows, arguments={"processing_class": processor}, options=options)
