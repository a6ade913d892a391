"""`regraft.GRPOConfig`: TRL's own, with the controls as extra fields."""

import dataclasses
from dataclasses import dataclass

import trl

from regraft.controls import options
from regraft.core import outcomes

TRL_FIELDS = {field.name for field in dataclasses.fields(trl.GRPOConfig)}
_FURTHER_PATCHES = {"async_grpo_prefetch": "controls-prefetch"}
_WAYS_OUT = {
    "disabled": "take it out of REGRAFT_DISABLE, or turn the control off",
    "refused": "install the versions that `regraft doctor` names, or turn the control off",
}


@dataclass
class GRPOConfig(options.Controls, trl.GRPOConfig):
    """TRL's `GRPOConfig` plus regraft's controls, which are all off by default."""

    def __post_init__(self) -> None:
        options.validate(self)
        require_patches(self)
        if self.grpo_fp16:
            self.fp16, self.bf16 = True, False
        super().__post_init__()

    def get_process_log_level(self) -> int:
        # Every Trainer asks this as it starts, also one that was unpatched after the config was made.
        require_patches(self)
        return int(super().get_process_log_level())

    def __repr__(self) -> str:
        return str(self)


def require_patches(args: "GRPOConfig") -> None:
    """A control that nothing would act on is an error."""
    problems = []
    for control in sorted(options.chosen(args).keys() - TRL_FIELDS):
        needed = ["controls", _FURTHER_PATCHES.get(control)]
        if control == "grpo_fp16" and args.use_vllm:
            needed.append("vllm-engine")
        for name in filter(None, needed):
            if not outcomes.is_applied(name):
                state, reason = outcomes.outcomes.get(name, ("not applied", ""))
                reason = _WAYS_OUT.get(state, reason or "call regraft.patch()")
                problems.append(f"{control} needs the patch {name}, which is {state}: {reason}")
    options.refuse(problems)
