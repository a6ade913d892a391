"""Half precision as this GPU has it: bfloat16, or float16 before Ampere."""

from regraft.trials import gpu

AUTOCAST_OPTIONS = {"bfloat16": "bf16", "float16": "fp16"}  # of a trainer's config


def half() -> str:
    return "bfloat16" if gpu.has_bfloat16() else "float16"
