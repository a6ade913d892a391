"""Will it fit on this GPU, with which batch size, and if with none, what else would make it?"""

import bisect
import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

from regraft.tools.plan import estimate, shape, spare, teachers, weights
from regraft.tools.plan.estimate import Job
from regraft.tools.plan.settings import Settings
from regraft.trials.gpu import total_bytes

SCHEMA = 1
_MARGIN = 1.2  # for the estimate's error, and the allocator's fragments
_CUDA_CONTEXT = 2**30
_LARGEST_BATCH = 4096
_SHORTEST = 64  # tokens; advice to go below this is of no use

# From those that leave the run as it is to those that change it most.
_REMEDIES: tuple[dict[str, Any], ...] = (
    {"gradient_checkpointing": True},
    {"precompute_ref_log_probs": True},
    {"dtype": "bfloat16"},
    {"use_peft": True},
    {"load_in_4bit": True},
)


def plan(
    model: str,
    trainer: str,
    settings: Settings,
    lengths: tuple[int, int],
    gpu_bytes: int | None,
    ignored: Mapping[str, str],
) -> dict[str, Any]:
    """Without `gpu_bytes`, the plan is for this machine's GPU, if any. Raises ValueError for bad input."""
    config = weights.load_config(model, settings.model_revision)
    if settings.dtype == "auto" and estimate.PASSES[trainer].has_teacher:  # each model then has its own
        settings = settings.but(teacher_dtype=settings.teacher_dtype or "auto")
    settings = weights.as_stored(config, settings)
    if settings.is_quantised and not settings.use_peft:
        raise ValueError("a quantised model trains only with use_peft=true")
    if gpu_bytes is None and not settings.use_cpu:
        gpu_bytes = total_bytes()
    job = _job(trainer, config, settings, lengths)
    moment, parts = _peak(job, gpu_bytes)
    document = {
        "schema": SCHEMA,
        "model": model,
        "trainer": trainer,
        "parameters": job.shape.weights.count,
        "prompt_length": job.prompt,
        "completion_length": job.completion,
        "settings": dataclasses.asdict(settings),
        "ignored": dict(ignored),
        "notes": list(_notes(job)),
        "peak_bytes": sum(parts.values()),
        "peak_at": moment,
        "parts": parts,
        "card_bytes": gpu_bytes,
        "spare": spare.gains(job, sum(parts.values()) + _CUDA_CONTEXT, gpu_bytes),
    }
    document |= dict.fromkeys(("verdict", "suggestion", "tight_split", "remedy", "largest_batch_size"))
    if gpu_bytes is None:
        return document
    document |= {"verdict": _verdict(job, gpu_bytes), "largest_batch_size": _largest_batch(job, gpu_bytes)}
    if split := _best_split(job, gpu_bytes):
        return document | {"suggestion": split}
    return document | {
        "tight_split": _best_split(job, gpu_bytes, "tight"),
        "remedy": _remedy(job, config, gpu_bytes),
    }


def _job(trainer: str, config: Any, settings: Settings, lengths: tuple[int, int]) -> Job:
    passes = estimate.PASSES[trainer]
    job = Job(trainer, _shape(config, settings, scores_rows=not passes.has_head), settings, *lengths)
    if not passes.has_teacher:
        return job
    frozen = (Job(trainer, _shape(*each), each.settings, *lengths) for each in teachers.read(settings))
    return dataclasses.replace(job, teachers=tuple(frozen))


def _shape(config: Any, settings: Settings, scores_rows: bool = False) -> shape.Shape:
    try:
        return shape.measure(config, settings, scores_rows)
    except ValueError:
        raise
    except Exception as error:  # building an architecture from any config can fail in any way
        raise ValueError(
            f"a {config.model_type} model's sizes could not be read ({type(error).__name__}: {error}), so "
            "it is not estimated. `regraft bench --config` measures a run's real peak"
        ) from error


def _notes(job: Job) -> Iterator[str]:
    if size := job.shape.weights.unquantised_expert_bytes:
        yield f"The fused experts, {size / 2**30:.1f} GiB, stay unquantised: they are no linear layers."
    if job.shape.sees_images:
        yield "The vision encoder's weights are counted, but not the activations of images."
        yield "An image's tokens are part of its prompt: count them in --prompt-length."
    if job.shape.recurrent_bytes is None:
        yield "The activations of the convolution or state-space layers are unknown, and come on top."
    elif job.shape.recurrent_layers and not job.settings.use_cpu:
        yield "Convolution and state-space layers are counted as torch runs them. Fused kernels keep less."
    if job.shape.recurrent_layers and job.samples and not job.settings.use_vllm:
        yield "In generation, those layers' state for each row is not counted, and comes on top."
    if any(teacher.shape.recurrent_layers for teacher in job.teachers):
        yield "The temporaries of the teacher's convolution or state-space layers are not counted."
    if job.settings.use_dora:
        yield "DoRA's temporary copy of each adapted matrix is not counted."


def _peak(job: Job, gpu_bytes: int | None) -> tuple[str, dict[str, int]]:
    moment, parts = estimate.peak(job)
    if job.samples and job.settings.use_vllm and job.settings.vllm_mode == "colocate":
        if gpu_bytes is None:
            raise ValueError("vLLM takes a share of the GPU, so name one with --card")
        parts["vLLM"] = job.settings.vllm_gpu_memory_utilization * gpu_bytes
    return moment, {name: round(size) for name, size in parts.items()}


def _verdict(job: Job, gpu_bytes: int) -> str:
    parts = _peak(job, gpu_bytes)[1]
    room = gpu_bytes - parts.pop("vLLM", 0) - (0 if job.settings.use_cpu else _CUDA_CONTEXT)
    needed = sum(parts.values())
    return "fits" if _MARGIN * needed <= room else "tight" if needed <= room else "too big"


def _least_batch(job: Job) -> int:
    return 2 if job.trainer == "kto" else 1  # its KL term needs another row's completion


def _splits(job: Job) -> Iterator[dict[str, int]]:
    """From the largest micro-batch down, with as many rows in each step and each generation as now."""
    settings = job.settings
    rows = settings.per_device_train_batch_size * settings.gradient_accumulation_steps
    generated = settings.generated_rows if job.samples else rows
    common = math.gcd(rows, generated)
    for batch in range(min(common, _LARGEST_BATCH), _least_batch(job) - 1, -1):
        split = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": rows // batch}
        if job.samples and settings.steps_per_generation:
            split["steps_per_generation"] = generated // batch
        if common % batch == 0:
            yield split


def _best_split(job: Job, gpu_bytes: int, verdict: str = "fits") -> dict[str, int] | None:
    return next((split for split in _splits(job) if _verdict(job.but(**split), gpu_bytes) == verdict), None)


def _remedy(job: Job, config: Any, gpu_bytes: int) -> dict[str, Any] | None:
    """Further settings with which a split fits. Each one lowers the estimate."""
    changed: dict[str, Any] = {}
    for change in _REMEDIES:
        settings = job.settings.but(**change)
        if settings == job.settings or (settings.load_in_4bit and not settings.use_peft):
            continue
        try:
            other = _job(job.trainer, config, settings, (job.prompt, job.completion))
        except ValueError:  # PEFT has no default layers for some models
            continue
        if sum(_peak(other, gpu_bytes)[1].values()) < 0.97 * sum(_peak(job, gpu_bytes)[1].values()):
            if "gradient_checkpointing" in change and settings.activation_checkpointing is not None:
                change = {"activation_checkpointing": True}  # the user's name for it, which wins
            job, changed = other, changed | change
            if split := _best_split(job, gpu_bytes):
                return changed | _new_in(split, job.settings)
    while job.prompt + job.completion >= 2 * _SHORTEST:
        job = dataclasses.replace(job, prompt=-(-job.prompt // 2), completion=-(-job.completion // 2))
        if split := _best_split(job, gpu_bytes):
            shorter = {"prompt_length": job.prompt, "completion_length": job.completion}
            return changed | _new_in(split, job.settings) | shorter
    return None


def _new_in(split: dict[str, int], settings: Settings) -> dict[str, int]:
    return {name: value for name, value in split.items() if getattr(settings, name) != value}


def _largest_batch(job: Job, gpu_bytes: int) -> int | None:
    """With all other settings as they are. A generation holds whole groups."""
    settings, stride = job.settings, 1
    if job.samples and not settings.generation_batch_size:
        steps = settings.generated_rows // settings.per_device_train_batch_size
        stride = settings.num_generations // math.gcd(settings.num_generations, steps)
    sizes = list(range(max(stride, _least_batch(job)), _LARGEST_BATCH + 1, stride))
    if job.samples and settings.generation_batch_size:
        sizes = [size for size in sizes if settings.generation_batch_size % size == 0]
    fitting = bisect.bisect(
        sizes,
        False,
        key=lambda size: _verdict(job.but(per_device_train_batch_size=size), gpu_bytes) != "fits",
    )
    return sizes[fitting - 1] if fitting else None
