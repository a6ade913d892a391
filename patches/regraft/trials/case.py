"""One training run, as data."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from regraft.trainers import TRAINERS, TrainerSpec


@dataclass(frozen=True)
class Case:
    trainer: str  # a name in TRAINERS

    model_type: str = "qwen2"  # any that transformers knows
    traits: Mapping[str, Any] = field(default_factory=dict)  # set on the model's config
    hidden: int = 32
    layers: int = 2
    vocabulary: int = 128
    spread: float = 0.15  # of the random weights; wide, so that a wrong mask or position shows
    dtype: str = "float32"
    attention: str | None = None  # `attn_implementation`; None leaves it to transformers
    pretrained: str | None = None  # a model's name or folder, in place of the random one
    on_device: bool = field(
        default=False, kw_only=True
    )  # make the random one there, in `dtype`, with no folder behind it
    hub_kernels: bool = field(default=False, kw_only=True)  # let transformers fetch them, on a GPU

    teacher: Mapping[str, Any] = field(default_factory=dict, kw_only=True)  # fields in which that differs

    lora: bool = True
    lora_options: Mapping[str, Any] = field(default_factory=dict)

    prompt: tuple[int, int] = (6, 24)  # shortest and longest, in tokens
    completion: tuple[int, int] = (1, 12)
    chat: bool = False
    rows: Sequence[Mapping[str, Any]] | None = None  # in place of the random data
    rewards: Sequence[Callable[..., Any]] = ()  # in place of the hash of each completion
    reward_levels: int = 4  # of that hash; few, so that some groups have no advantage

    batch: int = 4
    accumulation: int = 2
    generations: int = 4
    steps: int = 2
    seed: int = 0
    evaluate: bool = False
    options: Mapping[str, Any] = field(default_factory=dict)  # for the trainer's config
    arguments: Mapping[str, Any] = field(default_factory=dict)  # for the trainer; these win

    @property
    def spec(self) -> TrainerSpec:
        return TRAINERS[self.trainer]

    def of_teacher(self) -> "Case":
        """The case whose model is this one's teacher."""
        named = self.options.get("teacher_model_name_or_path", self.pretrained)
        return self.but(**{"seed": self.seed + 1, "pretrained": named, **self.teacher})

    def but(self, **changes: Any) -> "Case":
        return replace(self, **changes)

    def with_options(self, **options: Any) -> "Case":
        return replace(self, options={**self.options, **options})
