"""Count each part of a training step, once the probes and self-checks of the first step are over."""

import itertools
import os
import statistics
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn
from unittest import mock

import torch

import regraft
from regraft import trials
from regraft.core import notices
from regraft.emulation.counting import Counting, Counts
from regraft.engine import memory
from regraft.engine.scoring import headroom, replayed
from regraft.tools.bench import fast_paths
from regraft.tools.bench.launches import branches, narrow, sides
from regraft.tools.bench.launches.sides import Side
from regraft.trainers import TRAINERS
from regraft.trials import Case
from regraft.upstream.trainers import GRPOTrainer, Trainer

NAMES = {
    "token": "Decoded token, sdpa",
    "flash_token": "Decoded token, flash",
    "grpo": "GRPO micro-batch",
    "no_grad": "Pass without gradients",
    **{name: f"{spec.title} micro-batch" for name, spec in TRAINERS.items()},
    "packed_sft": "Packed SFT micro-batch",
    f"{narrow.RECOMPUTED}_dpo": "DPO micro-batch, no spare memory",
    f"{narrow.RECOMPUTED}_packed_sft": "Packed SFT micro-batch, no spare memory",
    "dropout_token": "Decoded token, dropout",
    "dropout_grpo": "GRPO micro-batch, dropout",
    "dropout_no_grad": "Pass without gradients, dropout",
    "dropout_packed_sft": "Packed SFT micro-batch, dropout",
    "hybrid_token": "A hybrid's decoded token",
    "hybrid_grpo": "A hybrid's GRPO micro-batch",
    "images_grpo": "GRPO micro-batch with an image",
}
_TOKENS, _COUNTED_TOKENS = 24, 5  # by then a decoding step has been captured and checked

Parts = dict[str, Counts]


class FellBack(Exception):
    """The patched trainer did not take its fast path, so its counts would not be regraft's."""


class _Sampled(Exception):
    """The rollouts are over, and the rest of the step is not needed."""


def count(side: Side) -> Parts:
    """For all layers, from two and from four: each further pair adds the same, and probing it is slow."""
    two, four, more = count_layers(side, 2), count_layers(side, 4), narrow.LAYERS // 2 - 1
    return {
        name: Counts({key: n + more * (four[name][key] - n) for key, n in counts.items()})
        for name, counts in two.items()
    }


def count_layers(side: Side, layers: int) -> Parts:
    """The plain and the tuned side have only the parts that the predictions need."""
    patched, found = side is Side.PATCHED, Parts()
    counts_all = side in (Side.STOCK, Side.PATCHED)
    with sides.running(side):
        for run in dict.fromkeys([*narrow.PREDICTED_RUNS, *(TRAINERS if counts_all else ())]):
            steps = 3 if patched and run in narrow.PREDICTED_RUNS else 2
            its = _passes(narrow.case(run, layers, side.attention).but(steps=steps), patched)
            if narrow.RECOMPUTED in its:
                found[f"{narrow.RECOMPUTED}_{run}"] = its.pop(narrow.RECOMPUTED)
            if "grpo" in its:
                its["token"] = _token(narrow.case(run, layers, side.attention), patched)
            found |= {narrow.part_of(run, part): counts for part, counts in its.items()}
        if counts_all:
            found["flash_token"] = _token(narrow.case("grpo", layers, "flash_attention_2"), patched)
            for model, case in narrow.other_models(layers).items():
                its = {"token": _token(case, patched), **_passes(case, patched)}
                found |= {f"{model}_{part}": counts for part, counts in its.items()}
    return found


def _passes(case: Case, patched: bool) -> Parts:
    with _built(case, patched) as trainer:
        adapters = [weight for weight in trainer.model.parameters() if weight.requires_grad]
        counting = Counting(adapters, narrow.RANK, narrow.VOCABULARY)
        found = dict(zip((case.trainer, narrow.RECOMPUTED), _micro_batches(trainer, counting), strict=False))
        if case.trainer == "grpo":
            found["no_grad"] = _without_gradients(trainer, counting)
    if patched:
        require_fast_paths(case.trainer, replays=False)
    return found


@contextmanager
def _built(case: Case, patched: bool) -> Iterator[Any]:
    with tempfile.TemporaryDirectory(prefix="regraft-bench-") as folder:
        yield trials.build(case, Path(folder), patched=patched).trainer


def require_fast_paths(trainer: str, *, replays: bool, scores: bool = True) -> None:
    if not_run := fast_paths.not_run(trainer, replays=replays, scores=scores):
        raise FellBack("; ".join(not_run))


def require_replayed_passes() -> None:
    if not notices.counts[headroom.TOPIC][replayed.REPLAYS]:
        raise FellBack("; ".join(notices.notes[headroom.TOPIC]) or "no training pass was replayed")


def _token(case: Case, patched: bool) -> Counts:
    """The median of the last tokens, from one draw to the next, so that sampling and stopping are in it."""
    counting, draw, marks = Counting(), torch.multinomial, list[Counts]()

    def marked_draw(*args: Any, **kwargs: Any) -> Any:
        if len(marks) == _TOKENS - _COUNTED_TOKENS - 1:
            stack.enter_context(counting.installed())
        marks.append(counting.counts.copy())
        if len(marks) == _TOKENS:
            stack.close()
        return draw(*args, **kwargs)

    def enough(**_: object) -> NoReturn:
        raise _Sampled

    with (
        _built(case.but(completion=(1, _TOKENS), rewards=[enough]), patched) as trainer,
        mock.patch.object(torch, "multinomial", marked_draw),
        ExitStack() as stack,
        suppress(_Sampled),
    ):
        trainer.train()
    if patched:
        require_fast_paths("grpo", replays=True, scores=False)
    if len(marks) != _TOKENS:
        raise LookupError(f"generation made {len(marks)} draws, not {_TOKENS}")
    steps = list(itertools.pairwise(marks))[-_COUNTED_TOKENS:]
    keys = ("launches", "kernels", "waits")
    return Counts({key: statistics.median_low(b[key] - a[key] for a, b in steps) for key in keys})


def _micro_batches(trainer: Trainer, counting: Counting) -> list[Counts]:
    """The loss and backward passes of the second step, and of a third that has no spare memory."""
    found, step, around_loss = list[Counts](), trainer.training_step, trainer.compute_loss_context_manager

    def training_step(*args: Any, **kwargs: Any) -> Any:
        if not trainer.state.global_step:
            return step(*args, **kwargs)
        without_spare = mock.patch.dict(os.environ, {memory.VARIABLE: "0"} if found else {})
        with without_spare, counting.installed(branches.trls_kernels()):
            loss = step(*args, **kwargs)
            found.append(counting.counts.copy())
            return loss

    def counted_from_here() -> Any:
        counting.counts.clear()
        return around_loss()

    # Declared harmless, or optimizations would be off.
    trainer.compute_loss_context_manager = regraft.harmless(counted_from_here)
    trainer.training_step = regraft.harmless(training_step)
    trainer.train()
    return found


def _without_gradients(trainer: GRPOTrainer, counting: Counting) -> Counts:
    score = scoring_without_gradients(trainer)
    score()  # the first call holds a probe
    counting.counts.clear()
    with counting.installed(branches.trls_kernels()):
        score()
    return counting.counts.copy()


def scoring_without_gradients(trainer: GRPOTrainer) -> Callable[[], object]:
    """Of the latest micro-batch, as for the old policy or a reference."""
    batch = trainer._buffered_inputs[0]
    ids, mask = (torch.cat([batch[f"prompt_{x}"], batch[f"completion_{x}"]], 1) for x in ("ids", "mask"))
    arguments = trainer.model, ids, mask, batch["completion_ids"].shape[1]
    images = {name: batch[name] for name in ("pixel_values", "num_images", "images") if name in batch}
    return torch.no_grad()(lambda: trainer._get_per_token_logps_and_entropies(*arguments, **images))
