"""The training steps that are predicted: how many rows they have, and how long those are."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

Lengths = NDArray[np.float64]


@dataclass(frozen=True)
class Rollouts:
    """GRPO. Each group has one prompt, and is one micro-batch."""

    title: str
    prompt: int
    shortest: int
    longest: int
    groups: int = 1
    generations: int = 8
    vllm: bool = False
    dropout: bool = False

    def completions(self) -> Lengths:
        """[generations, groups], evenly spread. Each column is a group; each row has neighbours by length."""
        lengths = np.linspace(self.shortest, self.longest, self.generations * self.groups)
        return lengths.reshape(self.generations, self.groups)


@dataclass(frozen=True)
class Preferences:
    """DPO on chat data: log-normal lengths, cut at TRL's default `max_length`. DPO turns dropout off."""

    title: str
    batch: int
    accumulation: int = 1
    median_prompt: int = 100
    median_completion: int = 220
    max_length: int = 1024

    def lengths(self, steps: int = 256) -> tuple[Lengths, Lengths]:
        """Of the prompts, [steps, batch, 1], and of their two completions, [steps, batch, 2]."""
        draw = np.random.default_rng(0)
        prompts = draw.lognormal(np.log(self.median_prompt), 0.9, (steps, self.batch, 1))
        completions = draw.lognormal(np.log(self.median_completion), 0.8, (steps, self.batch, 2))
        prompts = np.minimum(prompts, self.max_length - 1)
        return prompts, np.minimum(completions, self.max_length - prompts)


@dataclass(frozen=True)
class PackedText:
    """SFT with `packing=True`: one row a step, in which every token has a label."""

    title: str
    tokens: int = 8192
    document: int = 1024
    dropout: bool = False


Step = Rollouts | Preferences | PackedText

_REASONING = Rollouts("Reasoning GRPO without vLLM", prompt=150, shortest=1000, longest=4000)
_WITH_VLLM = replace(_REASONING, title="Reasoning GRPO with vLLM", groups=8, vllm=True)
_PACKED = PackedText("SFT, packed")
_DROPOUT = "{}, LoRA dropout"

STEPS: dict[str, Step] = {
    "grpo": _REASONING,
    "grpo-dropout": replace(_REASONING, title=_DROPOUT.format(_REASONING.title), dropout=True),
    "grpo-short": Rollouts("Short GRPO without vLLM", prompt=500, shortest=64, longest=256),
    "grpo-vllm": _WITH_VLLM,
    "grpo-vllm-dropout": replace(_WITH_VLLM, title=_DROPOUT.format(_WITH_VLLM.title), dropout=True),
    "dpo": Preferences("DPO, batch 8", batch=8),
    "dpo-batch-2": Preferences("DPO, batch 2", batch=2),
    "dpo-batch-2x8": Preferences("DPO, batch 2 x 8", batch=2, accumulation=8),
    "sft": _PACKED,
    "sft-dropout": replace(_PACKED, title=_DROPOUT.format(_PACKED.title), dropout=True),
}


def sentences() -> list[str]:
    short, pairs = STEPS["grpo-short"], STEPS["dpo"]
    assert isinstance(short, Rollouts) and isinstance(pairs, Preferences)
    return [
        f"Reasoning GRPO has a prompt of {_REASONING.prompt} tokens and {_REASONING.generations} completions "
        f"of {_REASONING.shortest:,} to {_REASONING.longest:,}; with vLLM it has {_WITH_VLLM.groups} such "
        f"groups. Short GRPO has a prompt of {short.prompt} and completions of {short.shortest} to "
        f"{short.longest}. Tuned stock always generates with vLLM.",
        f"DPO has log-normal lengths, with medians of {pairs.median_prompt} for prompts and "
        f"{pairs.median_completion} for completions, cut at {pairs.max_length:,}. SFT has one row of "
        f"{_PACKED.tokens:,} tokens, packed from documents of {_PACKED.document:,}.",
    ]
