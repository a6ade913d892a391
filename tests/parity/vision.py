"""Tiny vision-language models with their real processors, and random images."""

import random

import transformers
from PIL import Image

from parity.traits import GEMMA_4, SHARED_KV
from regraft.trials.data import make_rows, make_tokenizer

_SIDE, _PATCH = 8, 4
_GRIDS = [[8, 16], [16, 8]]
_ENCODER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
_SQUARE_ENCODER = _ENCODER | {"image_size": _SIDE, "patch_size": _PATCH}
TEMPLATE = (
    "{% for message in messages %} {{ message.role }}"
    "{% if message.content is string %} {{ message.content }}{% else %}"
    "{% for part in message.content %} {{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %}<eos>{% endfor %}{% if add_generation_prompt %} assistant{% endif %}"
)
SPECIAL = 4  # tokens at the end of the vocabulary, at most


def _image_processor(name, **options):
    return (getattr(transformers, f"{name}Pil", None) or getattr(transformers, name))(**options)


def _tokenizer(case, **special):
    """The special tokens are the last of the vocabulary."""
    tokenizer = make_tokenizer(case.vocabulary - len(special))
    tokenizer.add_special_tokens({"additional_special_tokens": list(special.values())})
    tokenizer._set_model_specific_special_tokens(special)
    return tokenizer


def _llava(case, template):
    tokenizer, sizes = (
        _tokenizer(case, image_token="<image>"),
        {"size": {"shortest_edge": _SIDE}, "crop_size": _SIDE},
    )
    traits = {"vision_config": _SQUARE_ENCODER | {"model_type": "clip_vision_model"}}
    traits["image_token_index"] = tokenizer.image_token_id
    if case.model_type == "llava_next":  # needs `image_sizes` as well as the pixels
        traits["image_grid_pinpoints"] = _GRIDS
        kind = transformers.LlavaNextProcessor
        images = _image_processor("LlavaNextImageProcessor", image_grid_pinpoints=_GRIDS, **sizes)
    else:
        kind, images = transformers.LlavaProcessor, _image_processor("CLIPImageProcessor", **sizes)
    processor = kind(
        images, tokenizer, _PATCH, "default", chat_template=template, num_additional_image_tokens=1
    )
    return traits, processor


def _gemma(case, template):
    tokenizer = _tokenizer(case, boi_token="<image>", eoi_token="<end>", image_token="<patch>")
    traits = {
        f"{name}_token_index": getattr(tokenizer, f"{name}_token_id") for name in ("boi", "eoi", "image")
    }
    traits |= {"vision_config": _SQUARE_ENCODER | {"image_size": 4 * _PATCH}, "mm_tokens_per_image": 16}
    traits["text_config"] = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
    images = _image_processor("Gemma3ImageProcessor", size={"height": 4 * _PATCH, "width": 4 * _PATCH})
    return traits, transformers.Gemma3Processor(
        images, tokenizer, chat_template=template, image_seq_length=16
    )


def _gemma_4(case, template):
    signs = {"boi": "<start>", "eoi": "<end>", "image": "<image>", "video": "<|video|>"}
    tokenizer = _tokenizer(case, **{f"{name}_token": sign for name, sign in signs.items()})
    traits = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in signs}
    sizes = {"patch_size": 2, "pooling_kernel_size": 2}
    encoder = _ENCODER | sizes | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 64}
    text = GEMMA_4 | SHARED_KV | {"sliding_window": 40, "use_bidirectional_attention": "vision"}
    images = _image_processor("Gemma4ImageProcessor", max_soft_tokens=70, **sizes)
    processor = _images_only(transformers.Gemma4Processor)(None, images, tokenizer, None, template)
    processor.audio_token = processor.boa_token = processor.eoa_token = "<audio>"  # it asks for them, unused
    return traits | {"vision_config": encoder, "text_config": text}, processor


def _images_only(kind):
    class ImagesOnlyProcessor(kind):
        """Their processors of video need torchvision."""

        def check_argument_for_proper_class(self, *_):
            pass

    return ImagesOnlyProcessor


def _qwen(case, template):
    signs = {name: f"<{name}>" for name in ("vision_start", "vision_end", "video", "image")}
    tokenizer = _tokenizer(case, **{f"{name}_token": sign for name, sign in signs.items()})
    traits = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in signs}
    encoder = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 2}
    encoder["out_hidden_size"] = case.hidden
    text = {"rope_scaling": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}}
    if case.model_type == "qwen2_5_vl":
        encoder |= {"window_size": 8, "fullatt_block_indexes": [1]}
        kind = transformers.Qwen2_5_VLProcessor
    else:
        encoder |= {"num_position_embeddings": 16}
        kind = transformers.Qwen3VLProcessor
    if case.model_type == "qwen3_vl":
        encoder["deepstack_visual_indexes"] = [0, 1]
    if case.model_type == "qwen3_5":
        text["layer_types"] = ["linear_attention", "full_attention"]
        text["partial_rotary_factor"] = 1.0

    images = _image_processor("Qwen2VLImageProcessor", patch_size=2, min_pixels=16, max_pixels=1024)
    template = template.replace("<image>", "<vision_start><image><vision_end>")
    processor = _images_only(kind)(images, tokenizer, chat_template=template)
    return traits | {"vision_config": encoder, "text_config": text}, processor


def traits_and_processor(case, template=TEMPLATE):
    """Raises ImportError where this release of transformers needs torchvision for the model."""
    families = {"llava": _llava, "llava_next": _llava, "gemma3": _gemma, "gemma4": _gemma_4}
    return families.get(case.model_type, _qwen)(case, template)


def with_images(case, counts=(1,)):
    """Rows have these numbers of images in turn. Every other row asks what the one before it asks."""
    traits, processor = traits_and_processor(case)
    words, draw = case.vocabulary - SPECIAL, random.Random(case.seed)
    rows = make_rows(
        case.but(chat=True, vocabulary=words), case.batch * case.accumulation * case.steps, case.seed
    )
    questions = [row["prompt"][0]["content"] for row in rows]
    for number, row in enumerate(rows):
        row["prompt"][0]["content"] = questions[number - number % 2]
        sizes = draw.choices([(8, 16), (16, 8), (16, 6)], k=counts[number % len(counts)])
        images = [Image.frombytes("RGB", size, draw.randbytes(3 * size[0] * size[1])) for size in sizes]
        for column in row.keys() - {"label"}:
            parts = [{"type": "image", "text": None}] * len(images) if column == "prompt" else []
            row[column][0]["content"] = [*parts, {"type": "text", "text": row[column][0]["content"]}]
        row |= {"image": images[0]} if case.trainer == "grpo" and counts == (1,) else {"images": images}
    options = {"remove_unused_columns": False}  # or old DPO drops the pixels
    if case.spec.samples:
        options["generation_kwargs"] = {"suppress_tokens": list(range(words, case.vocabulary))}
    arguments = {"processing_class": processor, **case.arguments}
    return case.but(traits=traits, rows=rows, arguments=arguments, options=options | dict(case.options))
