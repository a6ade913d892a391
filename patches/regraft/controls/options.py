"""The controls, their valid values, and the TRL fields that they conflict with."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, cast


@dataclass(frozen=True)
class Range:
    words: str
    lowest: float = 0
    highest: float = math.inf
    includes_lowest: bool = False
    kind: type = Real

    def holds(self, value: object) -> bool:
        if isinstance(value, bool) or not isinstance(value, self.kind):
            return False
        number = cast(float, value)
        above = number >= self.lowest if self.includes_lowest else number > self.lowest
        return bool(above and number <= self.highest and number != math.inf)


def _switch(meaning: str) -> bool:
    return field(default=False, metadata={"help": meaning})


def _number(meaning: str) -> Any:
    return field(default=None, metadata={"help": meaning})


@dataclass
class Controls:
    """The fields that `regraft.GRPOConfig` adds. docs/reference/controls.md defines each one."""

    decoupled_rewards: bool = _switch(
        "Normalise each reward function within its group, sum with reward_weights, normalise over the batch."
    )
    advantage_clip: float | None = _number("Clamp the final advantages to plus or minus this value.")
    skip_zero_advantage: bool = _switch(
        "Leave groups whose rewards are all equal out of the loss, its KL term and its denominator."
    )
    defer_rerolling: bool = _switch("Bring back the prompts of such groups later, at most twice.")
    dynamic_sampling: bool = _switch("Refill such groups with fresh prompts within the step (DAPO).")
    replay_buffer_size: int | None = _number(
        "Keep this many informative groups and replay them, importance-corrected, in place of such groups."
    )
    ref_model_ema_alpha: float | None = _number(
        "After each step, reference = alpha * policy + (1 - alpha) * reference. Needs beta > 0."
    )
    tis_threshold: float | None = _number(
        "Weight each token by its trainer probability over its sampler probability, truncated at this value."
    )
    off_policy_mask_threshold: float | None = _number(
        "Mask completions with a negative advantage whose mean KL from the sampler exceeds this value."
    )
    async_grpo_prefetch: bool = _switch(
        "Sample and reward the next batch in the background, at most one step stale, importance-corrected."
    )
    grpo_fp16: bool = _switch("Run the trainer, adapters and sampler in float16, with loss scaling.")


DEFAULTS = dataclasses.asdict(Controls())
RANGES = {
    "advantage_clip": Range("a finite number above 0"),
    "replay_buffer_size": Range("an integer from 1 to 1,000,000", highest=1_000_000, kind=Integral),
    "ref_model_ema_alpha": Range("a number above 0 and at most 1", highest=1),
    "tis_threshold": Range("a number above 0 and at most 100", highest=100),
    "off_policy_mask_threshold": Range("a finite number, 0 or more", includes_lowest=True),
}


def chosen(args: object) -> dict[str, Any]:
    """The controls that are on, by name."""
    values = {name: getattr(args, name, off) for name, off in DEFAULTS.items()}
    return {name: value for name, value in values.items() if value is not DEFAULTS[name]}


def assigned(args: object) -> list[str]:
    """The controls that were set on a config that has no such fields."""
    return sorted(chosen(args).keys() - set(getattr(args, "__dataclass_fields__", ())))


def validate(args: object) -> None:
    """Raise one ValueError that names every bad field."""
    invalid = dict(_invalid_values(args))
    conflicts = [f"{name} {problem}" for name, problem in _conflicts(args) if name not in invalid]
    refuse([*(f"{name} {problem}" for name, problem in invalid.items()), *conflicts])


def refuse(problems: list[str]) -> None:
    if problems:
        raise ValueError("Invalid GRPO controls:" + "".join(f"\n  - {problem}" for problem in problems))


def _invalid_values(args: object) -> Iterator[tuple[str, str]]:
    for name, value in chosen(args).items():
        if name not in RANGES and not isinstance(value, bool):
            yield name, f"must be True or False, not {value!r}"
        elif name in RANGES and not RANGES[name].holds(value):
            yield name, f"must be {RANGES[name].words}, or None for off, not {value!r}"


def _conflicts(args: Any) -> Iterator[tuple[str, str]]:
    on = chosen(args)
    # For each control, the TRL fields that it governs and the values besides the default that agree with it.
    governed: dict[str, dict[str, tuple[object, ...]]] = {
        "decoupled_rewards": {"multi_objective_aggregation": (), "scale_rewards": (True, "group")},
        "ref_model_ema_alpha": {
            "sync_ref_model": (),
            "ref_model_mixup_alpha": (),
            "ref_model_sync_steps": (),
        },
        "tis_threshold": {
            "vllm_importance_sampling_correction": (),
            "vllm_importance_sampling_mode": ("token_truncate",),
            "vllm_importance_sampling_cap": (on.get("tis_threshold"),),
            "vllm_importance_sampling_clip_max": (on.get("tis_threshold"),),
            "vllm_importance_sampling_clip_min": (),
        },
        "grpo_fp16": {"bf16": (False,), "bf16_full_eval": (), "cast_lm_head_to_fp32": ()},
    }
    defaults = {declared.name: declared.default for declared in dataclasses.fields(args)}
    for control in filter(on.__contains__, governed):
        for name, agreeing in governed[control].items():
            if name in defaults and getattr(args, name) not in (defaults[name], *agreeing):
                yield control, f"conflicts with {name}={getattr(args, name)!r}: set only one of them"
    if "ref_model_ema_alpha" in on and not args.beta > 0:
        yield "ref_model_ema_alpha", f"needs beta > 0: with beta={args.beta} there is no reference"
    if "grpo_fp16" in on and isinstance(args.model_init_kwargs, dict):
        for key in ("dtype", "torch_dtype"):
            if "bfloat16" in str(args.model_init_kwargs.get(key)):
                yield "grpo_fp16", f"conflicts with model_init_kwargs[{key!r}]=bfloat16: set only one of them"
