"""Each step's time, its completions, and its tokens through the policy's layers.

The live check counts in the time alone.
The model is not touched: a hook on any of its modules would keep regraft from capturing CUDA graphs.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast
from unittest import mock

import torch
import transformers
from torch import Tensor

from regraft.core import notices
from regraft.engine.probe import live
from regraft.trainers import TRAINERS
from regraft.trainers.online import hooks
from regraft.trials import gpu
from regraft.upstream.trainers import OnlineTrainer, Trainer


class _Tally(threading.local):  # rollouts may be sampled in a thread of their own
    generated: int | None = None  # tokens embedded since `generate` began; None outside it


class Meter(transformers.TrainerCallback):
    def __init__(self, seconds: list[float], tokens: list[int]) -> None:
        self._step_seconds, self._step_tokens = seconds, tokens
        self._tokens, self._since, self._tally = 0, time.perf_counter(), _Tally()

    @contextmanager
    def watching(self, model: Any) -> Iterator[None]:
        table, embed, generate = (
            model.get_input_embeddings(),
            torch.nn.functional.embedding,
            hooks.generate,
        )

        def embedding(input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            tokens = input.numel() if weight is table.weight else 0
            if self._tally.generated is None:
                self._tokens += tokens
            else:
                self._tally.generated += tokens
            return embed(input, weight, *args, **kwargs)

        def generating(*args: Any, **kwargs: Any) -> Any:
            before, self._tally.generated = _decoded(), 0
            try:
                return generate(*args, **kwargs)
            finally:  # a replayed step never reaches Python, so regraft's decoder gives its own count
                self._tokens += _decoded() - before or self._tally.generated
                self._tally.generated = None

        def checking(*args: Any, check: Any = live.check) -> Any:
            before = self._tokens, self._tally.generated
            try:
                return check(*args)
            finally:
                self._tokens, self._tally.generated = before

        with (
            mock.patch.object(live, "check", checking),
            mock.patch.object(torch.nn.functional, "embedding", embedding),
            mock.patch.object(hooks, "generate", generating),
        ):
            yield

    def on_step_end(self, *_: object, **__: object) -> None:
        gpu.synchronize()
        now = time.perf_counter()
        self._step_seconds.append(now - self._since)
        self._step_tokens.append(self._tokens)
        self._tokens, self._since = 0, now


class Completions(transformers.TrainerCallback):
    """The tokens of the batch that each step ended in. They need no reward function to show them."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = cast(OnlineTrainer, trainer)
        self._parts: list[list[tuple[Tensor, Tensor]]] = []

    def on_step_end(self, *_: object, **__: object) -> None:
        batch = self._trainer._buffered_inputs
        self._parts.append([(part["completion_ids"], part["completion_mask"]) for part in batch])

    def by_step(self) -> list[list[list[int]]]:
        """Sorted, because regrouping moves rows."""
        return [
            sorted(
                row[kept.bool()].tolist() for ids, mask in step for row, kept in zip(ids, mask, strict=True)
            )
            for step in self._parts
        ]


def _decoded() -> int:
    sampling = (spec for spec in TRAINERS.values() if spec.samples)
    return sum(notices.counts[f"{spec.name}-rollouts"]["computed tokens"] for spec in sampling)
