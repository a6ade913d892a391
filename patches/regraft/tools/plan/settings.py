"""The settings that decide a run's memory, by their names and with their defaults in TRL."""

import contextlib
import dataclasses
import difflib
import reprlib
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from regraft.trainers import TRAINERS

DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
USUAL_LENGTH = 512  # tokens of a prompt or a completion, where nothing says
LIMITS = ("max_length", "max_prompt_length", "max_completion_length")

_TRUTHS = dict.fromkeys(("yes", "true", "t", "y", "1"), True) | dict.fromkeys(
    ("no", "false", "f", "n", "0"), False
)


@dataclass(frozen=True)
class Settings:
    per_device_train_batch_size: int = 8
    gradient_accumulation_steps: int = 1
    gradient_checkpointing: bool = True
    activation_checkpointing: bool | None = None  # its newer name
    optim: str = "adamw_torch_fused"
    dtype: str = "float32"  # of the weights
    bf16: bool = True
    fp16: bool = False
    use_cpu: bool = False
    model_revision: str | None = None

    max_length: int | None = None
    max_prompt_length: int | None = None
    max_completion_length: int | None = None

    use_peft: bool = False
    lora_r: int = 16
    lora_target_modules: list | str | None = None
    lora_target_parameters: list | None = None
    lora_modules_to_save: list | None = None
    lora_dropout: float | int = 0.05
    disable_dropout: bool = True
    use_dora: bool = False
    load_in_4bit: bool = False
    load_in_8bit: bool = False
    use_bnb_nested_quant: bool = False

    precompute_ref_log_probs: bool = False  # DPO and KTO

    teacher_model_name_or_path: str | dict | None = None  # several are given by their IDs
    teacher_model_revision: str | None = None
    teacher_model_init_kwargs: dict | str | None = None
    teacher_dtype: str | None = None  # where those name none. TRL's script then takes `dtype`

    beta: float | int = 0.0  # of the trainers that sample, as are all that follow
    loss_type: list | str = "dapo"
    num_generations: int = 8
    steps_per_generation: int | None = None
    generation_batch_size: int | None = None
    use_vllm: bool = False
    vllm_mode: str = "colocate"
    vllm_gpu_memory_utilization: float | int = 0.3

    @property
    def autocasts(self) -> bool:
        return self.bf16 or self.fp16

    @property
    def generated_rows(self) -> int:
        steps = self.steps_per_generation or self.gradient_accumulation_steps
        return self.generation_batch_size or self.per_device_train_batch_size * steps

    @property
    def is_quantised(self) -> bool:
        return self.load_in_4bit or self.load_in_8bit

    def lengths(self, prompt: int | None, completion: int | None) -> tuple[int, int]:
        """The longest prompt and completion. What is not given is as long as the limits allow."""
        prompt = min(filter(None, (prompt, self.max_prompt_length)), default=None)
        completion = completion or self.max_completion_length
        if self.max_length is None:
            return prompt or USUAL_LENGTH, completion or USUAL_LENGTH
        room = max(self.max_length, 2)
        if prompt is None:
            prompt = max(room - completion, 1) if completion else room // 2
        prompt = min(prompt, room - 1)
        return prompt, min(completion or room, room - prompt)

    def optimizer_bytes(self, weight: float) -> float:
        """Of state for a trained weight of so many bytes. Raises ValueError for an unknown optimizer."""
        families = {
            "sgd": 0,
            "adafactor": 0,
            "lion": 1,
            "rmsprop": 1,
            "adagrad": 1,
            "adamw": 2,
            "ademamix": 3,
        }
        words = self.optim.split("_")
        states = next((count for family, count in families.items() if family in words), None)
        if states is None or {"galore", "apollo"} & set(words):
            raise ValueError(f"the state of optim={self.optim!r} is not known; known: {', '.join(families)}")
        return states * next(
            (size for word, size in {"4bit": 0.5, "8bit": 1, "32bit": 4}.items() if word in words), weight
        )

    def but(self, **changes: Any) -> "Settings":
        return dataclasses.replace(self, **changes)


NAMES = tuple(field.name for field in dataclasses.fields(Settings))


_TYPES = {name: typing.get_args(hint) or (hint,) for name, hint in typing.get_type_hints(Settings).items()}


def from_text(name: str, value: Any) -> Any:
    """As TRL's parser converts a file's value. YAML reads 1e-3, and whatever is in quotes, as text."""
    kind = _TYPES[name][0]
    if kind is bool and isinstance(value, str | int):
        return _TRUTHS.get(str(value).strip().lower(), value)
    if kind in (int, float) and isinstance(value, str):
        with contextlib.suppress(ValueError):
            return kind(value)
    if kind is list and str not in _TYPES[name] and isinstance(value, str):
        return [value]
    return str(value) if name.endswith("model_revision") else value


def read(trainer: str, values: Mapping[str, Any]) -> Settings:
    """Raises ValueError, naming the setting."""
    for name, value in values.items():
        if name not in _TYPES:
            hint = "".join(f" Did you mean {near}?" for near in difflib.get_close_matches(name, NAMES, 1))
            raise ValueError(f"the estimate does not use {name!r}.{hint} It uses: {', '.join(NAMES)}")
        allowed = _TYPES[name]
        if type(value) not in allowed:
            raise ValueError(f"{name} must be of type {allowed[0].__name__}, not {reprlib.repr(value)}")
        if type(value) is int and float not in allowed and value < 1:
            raise ValueError(f"{name} must be at least 1, not {value}")
        if type(value) is list and not all(isinstance(item, str) for item in value):
            raise ValueError(f"{name} must be a list of names, not {reprlib.repr(value)}")
    spec = TRAINERS[trainer]
    settings = Settings().but(**{**spec.defaults, **values})
    if spec.samples and not spec.has_rewards:  # one completion for each prompt, once for each step
        settings = settings.but(num_generations=1, steps_per_generation=None, generation_batch_size=None)
    if settings.lora_target_modules == ["all-linear"]:  # TRL unwraps it too
        settings = settings.but(lora_target_modules="all-linear")
    if settings.activation_checkpointing is not None:
        settings = settings.but(gradient_checkpointing=settings.activation_checkpointing)
    if settings.dtype not in (*DTYPE_BYTES, "auto"):
        raise ValueError(f"dtype must be {', '.join(DTYPE_BYTES)} or auto, not {settings.dtype!r}")
    if not 0 < settings.vllm_gpu_memory_utilization <= 1:
        raise ValueError("vllm_gpu_memory_utilization must be above 0 and at most 1")
    return settings
