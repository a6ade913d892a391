"""What is trained: built-in workloads, and the user's settings on top of them."""

import dataclasses
import difflib
import itertools
from collections.abc import Mapping
from typing import Any

import torch

from regraft.tools.bench import agents, images, precision, shapes, texts
from regraft.tools.bench.shapes import Shape
from regraft.trainers import TRAINERS
from regraft.trials import Case, gpu
from regraft.trials.training import classes

_BY_DEFAULT = ("grpo", "dpo", "kto")
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
DOWNLOADING = {"smollm2-grpo": "grpo", "smollm2-dpo": "dpo"}

# Settings that a case holds itself, by their names in TRL's trainer and model configs.
_OF_CASE = {
    "per_device_train_batch_size": ("batch", int),
    "gradient_accumulation_steps": ("accumulation", int),
    "num_generations": ("generations", int),
    "max_steps": ("steps", int),
    "seed": ("seed", int),
    "use_peft": ("lora", bool),
    "dtype": ("dtype", str),
    "attn_implementation": ("attention", str),
}
_LEAST = {"seed": 0, "max_steps": 2}  # the first step is not timed


def built_in(on_gpu: bool) -> dict[str, Case]:
    """Random weights and random words. On a GPU the model has about the shape of Qwen2.5-0.5B."""
    base = _base("dpo", on_gpu).but(
        traits={"max_position_embeddings": 8192}, spread=0.02, batch=8, accumulation=1
    )
    base = (
        base.but(hidden=896, layers=24, vocabulary=151936)
        if on_gpu
        else base.but(hidden=256, layers=6, vocabulary=8192)
    )
    grpo = base.but(trainer="grpo", prompt=(128, 384), completion=(1, 128), generations=8, accumulation=2)
    dpo = base.but(prompt=(64, 384), completion=(16, 160))
    kinds = ["conv", "conv", "full_attention"] * base.layers
    return {
        "grpo": grpo,
        "grpo-reasoning": grpo.but(prompt=(32, 96), completion=(1, 320)),
        "grpo-small-batches": grpo.but(batch=2, accumulation=8),
        **{
            name: (grpo if spec.samples else dpo).but(trainer=name, teacher={"layers": 2 * base.layers})
            for name, spec in TRAINERS.items()
        },
        "hybrid": grpo.but(model_type="lfm2", traits={**base.traits, "layer_types": kinds[: base.layers]}),
        "images": grpo.but(model_type=images.MODEL_TYPE, prompt=(16, 64)),  # a run adds the images
        "dense": base.but(prompt=(2, 2), completion=(128, 128)),
        "wide-vocab": base.but(
            hidden=128, layers=2, vocabulary=151936, prompt=(32, 64), completion=(64, 160), steps=2
        ),
        "long": dpo.but(prompt=(640, 3840), completion=(160, 1600), batch=1),
    }


def qwen3() -> dict[str, Case]:
    """In the order in which a short time budget should go to them."""
    cases = {}
    for trainers in _BY_DEFAULT[:2], _BY_DEFAULT[2:], [name for name in TRAINERS if name not in _BY_DEFAULT]:
        for size, trainer in itertools.product([*shapes.QWEN3, "tiny"], trainers):
            case = _base(trainer, on_gpu=True).but(dtype=precision.half(), spread=0.02, accumulation=1)
            if size == "tiny":
                case = case.but(batch=4, generations=4, prompt=(8, 16), completion=(4, 12))
            else:
                prompt = (500 if case.spec.samples else 250, 500)
                case = case.but(batch=8, generations=8, prompt=prompt, completion=(64, 256))
            cases[f"{trainer}-{size.lower()}"] = shapes.QWEN3.get(size, shapes.TINY).given_to(case)
    return cases


def rollouts() -> dict[str, Case]:
    """GRPO on the Qwen3 sizes where generation is most of a step. Stock needs minutes for each."""
    cases, sizes = (
        {},
        {name.removeprefix("grpo-"): case for name, case in qwen3().items() if case.trainer == "grpo"},
    )
    for (size, case), (suffix, groups) in itertools.product(sizes.items(), {"": 1, "-64": 8}.items()):
        prompt, reasoning, reply = (16, 32, 4) if size == "tiny" else (150, 1024, 64)
        case = case.but(batch=8, generations=8, accumulation=groups, prompt=(prompt, prompt))
        cases[f"reasoning-{size}{suffix}"] = case.but(completion=(reasoning, reasoning))
        cases[f"agent-{size}{suffix}"] = agents.episodes(case, turns=8, reply=reply)
    return cases


def by_default(case: Case) -> bool:
    """Whether a GPU runs this Qwen3 workload unasked. More would leave the peers no time."""
    return case.trainer in _BY_DEFAULT and Shape.of(case) != shapes.TINY


def obstacle(case: Case) -> str | None:
    """Why one of the Qwen3 workloads cannot run here, if it cannot."""
    shape, free = Shape.of(case), gpu.free_bytes()
    if free is None:
        return None if shape == shapes.TINY else "it needs a GPU; `launches` predicts it without one"
    if (case.dtype == "bfloat16" or case.options.get("bf16")) and not gpu.has_bfloat16():
        return "this GPU has no bfloat16; without the settings dtype and bf16, it trains in float16"
    weights = shape.weight_bytes * getattr(torch, case.dtype).itemsize // 2
    needed = 1.25 * weights + 2**30  # a low estimate: a side that needs more fails, and says so
    if needed > free:
        return f"it does not fit: it needs at least {needed / 2**30:.1f} GiB, and {free / 2**30:.1f} are free"
    return None


def pretrained(model: str, trainer: str, on_gpu: bool) -> Case:
    """Without rows: `with_rows` adds them once the settings say how many."""
    case = _base(trainer, on_gpu).but(pretrained=model, accumulation=1, completion=(1, 128 if on_gpu else 32))
    return case.but(batch=8, generations=8) if on_gpu or case.spec.samples else case.but(batch=2)


def with_rows(case: Case, rows: list[dict[str, Any]] | None, chat: bool) -> Case:
    return case.but(rows=rows or texts.questions(case.trainer, rows_needed(case), chat, case.seed))


def rows_needed(case: Case) -> int:
    return case.batch * case.accumulation * case.steps


def with_settings(case: Case, settings: Mapping[str, Any]) -> Case:
    """Raises ValueError for a setting that this trainer lacks."""
    known = {field.name for field in dataclasses.fields(classes(case.trainer, patched=False)[1])}
    if case.pretrained is None:  # no random text is cut short
        limits = {"max_length": 8192, "max_prompt_length": 4096}
        case = case.with_options(**{name: limit for name, limit in limits.items() if name in known})
    for name, value in settings.items():
        if name in _OF_CASE:
            field, kind = _OF_CASE[name]
            case = case.but(**{field: _checked(name, value, kind)})
        elif name == "lora_r":
            case = case.but(lora_options={**case.lora_options, "r": _checked(name, value, int)})
        elif name in known:
            case = case.with_options(**{name: value})
        else:
            near = difflib.get_close_matches(name, [*known, *_OF_CASE, "lora_r"], 1)
            raise ValueError(
                f"{case.trainer} has no setting {name!r}" + "".join(f"; the nearest is {n}" for n in near)
            )
    if case.dtype not in ("float32", "bfloat16", "float16"):
        raise ValueError(f"dtype must be float32, bfloat16 or float16, not {case.dtype!r}")
    if chosen := settings.keys() & {"bf16", "fp16"}:  # the user's choice replaces the default
        return case.with_options(**dict.fromkeys({"bf16", "fp16"} - chosen, False))
    return case


def _checked(name: str, value: Any, kind: type) -> Any:
    least = _LEAST.get(name, 1)
    if (kind is int and isinstance(value, int) and value < least) or type(value) is not kind:
        wanted = {int: f"a whole number of at least {least}", bool: "true or false", str: "a name"}[kind]
        raise ValueError(f"{name} must be {wanted}, not {value!r}")
    return value


def _base(trainer: str, on_gpu: bool) -> Case:
    options = {"learning_rate": 1e-3, "gradient_checkpointing": True, "bf16": False}
    options[precision.AUTOCAST_OPTIONS[precision.half()]] = on_gpu
    options["gradient_checkpointing_kwargs"] = {"use_reentrant": False}  # type: ignore[assignment]
    lora = {"r": 16, "init_lora_weights": True}
    return Case(trainer, steps=3, reward_levels=100, lora_options=lora, options=options)
