"""Compare `regraft plan` with the peaks of real training runs. Exits 1 if one is off by more than 20%.

python benchmarks/plan_accuracy.py [NAME ...]
"""

import os
import sys
from dataclasses import replace
from unittest import mock

from regraft.engine.probe import live
from regraft.tools.bench import runs, workloads
from regraft.tools.bench.isolation import isolated
from regraft.tools.plan import estimate, settings, shape
from regraft.trials import Case, gpu
from regraft.trials.models import small_config

_BASE = workloads.built_in(on_gpu=False)["dpo"].but(
    steps=2, layers=4, batch=4, prompt=(256, 256), completion=(128, 128)
)
_BASE = _BASE.with_options(optim="adamw_torch_fused")
_GRPO = _BASE.but(trainer="grpo", batch=8, generations=8, completion=(48, 48))
_WIDE = _BASE.but(hidden=128, layers=2, vocabulary=151936, batch=2, prompt=(64, 64), completion=(64, 64))
_SFT = _BASE.but(trainer="sft").with_options(completion_only_loss=False)
_DROPOUT = {**_BASE.lora_options, "lora_dropout": 0.05}
_DELTA_NET = {"layer_types": ["linear_attention", "full_attention"] * 2, "linear_num_key_heads": 2}
_DELTA_NET |= {"linear_num_value_heads": 4, "linear_key_head_dim": 64, "linear_value_head_dim": 64}

CASES = {
    "dpo": _BASE,
    "dpo-full": _BASE.but(lora=False),
    "dpo-no-checkpointing": _BASE.with_options(gradient_checkpointing=False),
    "dpo-long": _BASE.but(batch=1, layers=3, prompt=(2560, 2560), completion=(640, 640)),
    "dpo-autocast": _BASE.but(batch=2).with_options(bf16=True),
    "dpo-bfloat16": _BASE.but(batch=2, dtype="bfloat16").with_options(bf16=True),
    "dpo-wide-vocab": _WIDE,
    "dpo-wide-vocab-full": _WIDE.but(lora=False, accumulation=2).with_options(optim="adamw_torch"),
    "dpo-tied-full": _WIDE.but(model_type="llama", lora=False, traits={"tie_word_embeddings": True}),
    "dpo-gpt2": _BASE.but(model_type="gpt2"),
    "dpo-mixtral-full": _BASE.but(model_type="mixtral", lora=False, layers=3),
    "dpo-lfm2": _BASE.but(model_type="lfm2", traits={"layer_types": ["conv", "full_attention"] * 2}),
    "dpo-qwen3.5": _BASE.but(model_type="qwen3_5_text", batch=2, traits=_DELTA_NET),
    "kto": _BASE.but(trainer="kto"),
    "kto-gemma3-full": _BASE.but(trainer="kto", model_type="gemma3_text", lora=False, accumulation=2),
    "grpo": _GRPO.but(accumulation=2),
    "grpo-full-kl": _GRPO.but(model_type="qwen3", lora=False).with_options(beta=0.04),
    "grpo-small-batches": _GRPO.but(batch=2, accumulation=4),
    "grpo-many-rollouts": _GRPO.but(accumulation=8, prompt=(512, 512), completion=(16, 16)),
    "rloo": _GRPO.but(trainer="rloo"),
    "distillation": _GRPO.but(trainer="distillation", teacher={"layers": 8}),
    "sft": _SFT,
    "sft-dropout": _SFT.but(lora_options=_DROPOUT).with_options(gradient_checkpointing=False),
    "reward": _BASE.but(trainer="reward"),
}


def estimated(case: Case) -> int:
    options = {name: value for name, value in case.options.items() if name in settings.NAMES}
    chosen = settings.Settings(
        per_device_train_batch_size=case.batch,
        gradient_accumulation_steps=case.accumulation,
        num_generations=case.generations if case.spec.has_rewards else 1,
        dtype=case.dtype,
        use_cpu=not gpu.is_present(),
        use_peft=case.lora,
        lora_target_modules="all-linear",
        lora_dropout=case.lora_options.get("lora_dropout", 0.0),
        disable_dropout=False,
        **options,
    )
    config = small_config(case.model_type, case, dict(case.traits))
    sizes = shape.measure(config, chosen, scores_rows=not estimate.PASSES[case.trainer].has_head)
    job = estimate.Job(case.trainer, sizes, chosen, case.prompt[1], case.completion[1])
    if case.spec.has_teacher:
        frozen, its = settings.Settings(dtype=case.dtype), case.of_teacher()
        sizes = shape.measure(small_config(its.model_type, its, dict(its.traits)), frozen)
        job = replace(job, teachers=(replace(job, shape=sizes, settings=frozen),))
    return round(sum(estimate.peak(job)[1].values()))


def weigh(case: Case) -> runs.Measured:
    """Without the live check, which takes more only where memory allows it."""
    with mock.patch.object(live, "check", lambda _, plan, *__: plan):
        return runs.weigh(case, patched=True)


def measured(case: Case) -> tuple[int, int]:
    """The weights, and the peak with them. Every row is as long as it may be, as the estimate assumes."""
    if case.spec.samples:
        case = case.with_options(generation_kwargs={"min_new_tokens": case.completion[1]})
    found = isolated("memory", weigh, workloads.with_settings(case, {}))
    if found.added_bytes is None:
        sys.exit("this system does not report a process's peak memory")
    return found.weight_bytes, found.weight_bytes + found.added_bytes


def main() -> None:
    # A CPU with bfloat16 instructions would keep compiled code for each shape, which is no tensor.
    os.environ.update(ONEDNN_PRIMITIVE_CACHE_CAPACITY="0", LRU_CACHE_CAPACITY="1")
    print("| Run | Weights, MiB | Measured peak | Estimate | Error |\n|---|--:|--:|--:|--:|")
    errors = []
    for name in sys.argv[1:] or CASES:
        (weights, peak), guess = measured(CASES[name]), estimated(CASES[name])
        errors.append(guess / peak - 1)
        sizes = " | ".join(f"{size / 2**20:.0f}" for size in (weights, peak, guess))
        print(f"| {name} | {sizes} | {errors[-1]:+.0%} |", flush=True)
    sys.exit(max(map(abs, errors)) > 0.2)


if __name__ == "__main__":
    main()
