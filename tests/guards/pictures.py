"""A tiny LLaVA with random images. Its processor needs no torchvision on any release."""

import random

import transformers
from PIL import Image

from regraft.trials import Case
from regraft.trials.data import make_rows, make_tokenizer

_SIDE, _PATCH, _IMAGE_TOKEN = 8, 4, 127
TEMPLATE = (
    "{% for message in messages %} {{ message.role }}"
    "{% if message.content is string %} {{ message.content }}{% else %}"
    "{% for part in message.content %} {{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %}<eos>{% endfor %}{% if add_generation_prompt %} assistant{% endif %}"
)


def seeing(steps, template=TEMPLATE, **options):
    tokenizer = make_tokenizer(_IMAGE_TOKEN)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    kind = getattr(transformers, "CLIPImageProcessorPil", None) or transformers.CLIPImageProcessor
    images = kind(size={"shortest_edge": _SIDE}, crop_size=_SIDE)
    processor = transformers.LlavaProcessor(
        images, tokenizer, _PATCH, "default", chat_template=template, num_additional_image_tokens=1
    )
    tower = {"model_type": "clip_vision_model", "image_size": _SIDE, "patch_size": _PATCH}
    tower |= {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    draw, case = random.Random(0), Case("grpo", "llava", steps=steps, reward_levels=1000)
    rows = make_rows(case.but(chat=True, vocabulary=_IMAGE_TOKEN), 2 * steps, seed=0)
    return case.but(
        traits={"vision_config": tower, "image_token_index": _IMAGE_TOKEN},
        rows=[row | {"image": Image.frombytes("RGB", (8, 8), draw.randbytes(192))} for row in rows],
        arguments={"processing_class": processor},
        options={"generation_kwargs": {"suppress_tokens": [_IMAGE_TOKEN]}, **options},
    )
