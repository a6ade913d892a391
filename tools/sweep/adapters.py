"""Each method of the installed PEFT, on a small Llama."""

import dataclasses
from collections.abc import Callable

import peft

from regraft.trials import Case
from tools.sweep import families

# A method takes those that its config has. The sizes fit so small a model.
_SETTINGS = {
    "task_type": "CAUSAL_LM",
    "target_modules": ["q_proj", "v_proj", "down_proj"],
    "total_step": 8,
    "token_indices": [7, 8, 9, 10],
    **dict.fromkeys(
        ("r", "num_virtual_tokens", "block_size", "vector_length", "group_size", "adapter_len"), 4
    ),
    **dict.fromkeys(("n_frequency", "encoder_hidden_size"), 16),
    **dict.fromkeys(("num_subspaces", "adapter_layers"), 2),
}
_SPECIAL: dict[str, dict[str, object]] = {
    "ADAPTION_PROMPT": {"target_modules": None},
    "IA3": {"feedforward_modules": ["down_proj"]},
    "LN_TUNING": {"target_modules": ["input_layernorm"]},
    "OFT": {"oft_block_size": 0},
    "SHADOW": {"target_modules": None, "shadow_dropout": 0.0},
    "TRAINABLE_TOKENS": {"target_modules": ["embed_tokens"]},
}


def names() -> list[str]:
    return sorted(kind.value for kind in peft.PEFT_TYPE_TO_CONFIG_MAPPING)


def cases(method: str) -> Callable[[str, int], Case]:
    """As `families.cases`. A new adapter's zeros hide what it does, so it takes several large steps."""
    kind, of_family = peft.PEFT_TYPE_TO_CONFIG_MAPPING[peft.PeftType(method)], families.cases("llama")
    settings = {
        field.name: _SETTINGS[field.name] for field in dataclasses.fields(kind) if field.name in _SETTINGS
    }

    def case(trainer: str, seed: int) -> Case:
        base = of_family(trainer, seed).with_options(learning_rate=0.2)
        adapter = kind(**settings | _SPECIAL.get(method, {}))
        if adapter.is_prompt_learning:  # a prefix is a KV cache, which checkpointing drops
            base = base.with_options(gradient_checkpointing=False)
        return base.but(
            steps=3, lora=True, arguments={"model": base.arguments["model"], "peft_config": adapter}
        )

    return case
