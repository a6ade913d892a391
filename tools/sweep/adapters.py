"""Each method of the installed PEFT, on a small Qwen3."""

import dataclasses
from collections.abc import Callable

import peft

from regraft.trials import Case
from tools.sweep import families

_WANTED = {
    "task_type": "CAUSAL_LM",
    "target_modules": ["q_proj", "v_proj", "down_proj"],
    "r": 4,
    "num_virtual_tokens": 3,
    "total_step": 8,
}
# Where a method's defaults do not fit so small a model, or it has none.
_SPECIAL: dict[str, dict[str, object]] = {}


def names() -> list[str]:
    return sorted(kind.value for kind in peft.PEFT_TYPE_TO_CONFIG_MAPPING)


def cases(method: str) -> Callable[[str, int], Case]:
    """As `families.cases`. A new adapter's zeros hide what it does, so it takes several large steps."""
    kind, of_family = peft.PEFT_TYPE_TO_CONFIG_MAPPING[peft.PeftType(method)], families.cases("qwen3")
    settings = {
        field.name: _WANTED[field.name] for field in dataclasses.fields(kind) if field.name in _WANTED
    }

    def case(trainer: str, seed: int) -> Case:
        base = of_family(trainer, seed).with_options(learning_rate=0.2)
        adapter = kind(**settings | _SPECIAL.get(method, {}))
        return base.but(
            steps=3, lora=True, arguments={"model": base.arguments["model"], "peft_config": adapter}
        )

    return case
