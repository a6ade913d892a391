"""A tiny LLaVA with random images. Its processor needs no torchvision on any release."""

import random

from PIL import Image

from parity.vision import TEMPLATE, traits_and_processor
from regraft.trials import Case
from regraft.trials.data import make_rows


def seeing(steps, template=TEMPLATE, **options):
    draw, case = random.Random(0), Case("grpo", "llava", steps=steps, reward_levels=1000)
    traits, processor = traits_and_processor(case, template)
    image_token = traits["image_token_index"]
    rows = make_rows(case.but(chat=True, vocabulary=image_token), 2 * steps, seed=0)
    return case.but(
        traits=traits,
        rows=[row | {"image": Image.frombytes("RGB", (8, 8), draw.randbytes(192))} for row in rows],
        arguments={"processing_class": processor},
        options={"generation_kwargs": {"suppress_tokens": [image_token]}, **options},
    )
