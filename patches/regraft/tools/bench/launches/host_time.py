"""The host's time for each part of a step: CPU time on a model so narrow that its arithmetic hardly counts.

Each side has a process of its own, and they take turns, so that a busy machine slows all of them alike.
"""

import dataclasses
import functools
import itertools
import statistics
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple, cast
from unittest import mock

import torch
import transformers
from torch import Tensor

import regraft
from regraft import trials
from regraft.emulation import attention, kernels
from regraft.emulation.graph import OperatorList
from regraft.engine import device, memory
from regraft.engine.device import torch_rms_norm
from regraft.tools.bench.launches import narrow, parts, sides
from regraft.tools.bench.launches.sides import Side
from regraft.upstream.trainers import GRPOTrainer

ROUNDS = 13
BETWEEN = "between"  # two steps of DPO: clipping, the optimizer, logging and the next batch
NAMES = {
    f"{narrow.REPLAYED}_dpo": "DPO micro-batch, where regraft replays it",
    f"{narrow.JOINED}_dpo": "DPO micro-batch, where regraft has joined it to an earlier one",
    BETWEEN: "Between two of DPO's steps",
}

Seconds = dict[str, float]  # by part


class Ratio(NamedTuple):
    """The quartiles, over the rounds, of a side's time over the plain side's in the same round."""

    low: float
    median: float
    high: float


def measure(
    processes: Mapping[Side, Callable[..., Any]], layers: int = narrow.LAYERS, rounds: int = ROUNDS
) -> dict[Side, dict[str, Ratio]]:
    """`processes` each call a function in that side's process."""
    found: dict[Side, dict[str, Ratio]] = {side: {} for side in processes}
    for run in narrow.TIMED_RUNS:
        for side, call in processes.items():
            call(_prepare, side, run, layers)
        timed = [{side: call(_time) for side, call in processes.items()} for _ in range(rounds)]
        for side in processes:
            found[side] |= ratios([(turn[side], turn[Side.PLAIN]) for turn in timed])
    return found


def ratios(rounds: list[tuple[Seconds, Seconds]]) -> dict[str, Ratio]:
    """From each round's seconds of a side and of the plain one. `BETWEEN` is a share of DPO's micro-batch."""
    found = {}
    for part in rounds[0][0]:
        values = [own[part] / plain["dpo" if part == BETWEEN else part] for own, plain in rounds]
        found[part] = Ratio(*statistics.quantiles(values, method="inclusive"))
    return found


class _Stopwatch(transformers.TrainerCallback):
    """Trains in a thread that waits after each step, so that the sides can take turns step by step."""

    def __init__(self, side: Side, run: str, layers: int) -> None:
        case = narrow.case(run, layers, side.attention, rows=2).but(steps=10**6, completion=(1, 4))
        self._case = case.with_options(optim="adamw_torch_fused", max_grad_norm=1.0)
        self._side, self._run = side, run
        self._marks: defaultdict[str, list[float]] = defaultdict(list)
        self._goes_on: SimpleQueue[bool] = SimpleQueue()
        self._results: SimpleQueue[Seconds | Exception] = SimpleQueue()
        self._thread = threading.Thread(target=self._train, daemon=True)
        self._thread.start()

    def step(self) -> Seconds:
        self._goes_on.put(True)
        if isinstance(result := self._results.get(), Exception):
            raise result
        return result

    def close(self) -> None:
        self._goes_on.put(False)
        self._thread.join()

    def _train(self) -> None:
        try:
            with tempfile.TemporaryDirectory(prefix="regraft-bench-") as folder, self._running():
                trainer = trials.build(self._case, Path(folder), patched=self._side is Side.PATCHED).trainer
                around_loss = trainer.compute_loss_context_manager
                trainer.compute_loss_context_manager = self._marking("start", around_loss)
                trainer.training_step = self._marking("end", trainer.training_step)
                trainer.add_callback(self)
                self._trainer = trainer
                self._wait()
                trainer.train()
        except Exception as error:  # `step` raises it in the caller's thread
            self._results.put(error)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: object) -> None:
        self._results.put({narrow.part_of(self._run, part): seconds for part, seconds in self._parts()})
        control.should_training_stop = not self._wait()

    def _wait(self) -> bool:
        goes_on = self._goes_on.get()
        self._marks.clear()
        self._resumed = time.process_time()
        return goes_on

    def _parts(self) -> Iterator[tuple[str, float]]:
        middle, name = self._case.accumulation // 2, self._case.trainer  # neither pass is in a joined one
        start, end = self._marks["start"][middle], self._marks["end"][middle]
        yield name, end - start
        if self._run == "dpo":
            yield BETWEEN, time.process_time() - self._resumed - (end - start)
        if name == "grpo":
            score = parts.scoring_without_gradients(cast(GRPOTrainer, self._trainer))
            start = time.process_time()
            score()
            yield "no_grad", time.process_time() - start
        if self._side is Side.PATCHED:
            parts.require_fast_paths(name, replays=False)
            if self._run.startswith(narrow.REPLAYED) and self._trainer.state.global_step > 2:
                parts.require_replayed_passes()
        elif draws := self._marks["draw"]:  # regraft's tokens are replayed, and a CPU cannot time that
            yield "token", (draws[-1] - draws[0]) / (len(draws) - 1)

    def _marking(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def marked(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            self._marks[name].append(time.process_time())
            return result

        return regraft.harmless(marked)  # or optimizations would be off

    @contextmanager
    def _running(self) -> Iterator[None]:
        changes: list[tuple[object, str, object]] = [
            (attention, "varlen", _flash_attention),  # stock's flash attention calls it
            (torch, "multinomial", self._marking("draw", torch.multinomial)),
        ]
        table = kernels.kernels(torch.device("cpu"))
        if self._run.startswith(narrow.REPLAYED):
            # A replay takes the host no time, so only a graph's first one runs, for its check.
            changes.append((OperatorList, "replay", functools.cache(OperatorList.replay)))
        else:
            # The reference kernels run Python that a GPU's do not, and that would count as the host's time.
            table = dataclasses.replace(table, varlen_attention=_flash_attention, rms_norm=torch_rms_norm)
            changes.append((memory, "steps_to_hold", lambda: 0))
        with sides.running(self._side), ExitStack() as stack:
            for change in (*changes, (device, "_table", lambda *_: table)):
                stack.enter_context(mock.patch.object(*change))
            yield


_stopwatch: _Stopwatch | None = None  # of this process


def _prepare(side: Side, run: str, layers: int) -> None:
    global _stopwatch
    if _stopwatch is not None:
        _stopwatch.close()
    torch.set_num_threads(1)  # a waiting thread's time would count
    _stopwatch = _Stopwatch(side, run, layers)
    for _ in range(3):  # they hold the probe, the self-checks and the captures
        _stopwatch.step()


def _time() -> Seconds:
    assert _stopwatch is not None
    return _stopwatch.step()


def _flash_attention(
    states: list[Tensor], cu_seqlens: list[Tensor], _: list[int], scale: float | None, window: int | None
) -> Tensor:
    """One call, as on a GPU. The reference kernel loops over the sequences in Python."""
    mask = _mask(*(tuple(x.tolist()) for x in cu_seqlens), window, states[0].dtype)
    query, key, value = (x.transpose(0, 1)[None] for x in states)
    attended = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, mask, scale=scale, enable_gqa=True
    )
    return attended.squeeze(0).transpose(0, 1)


@functools.lru_cache
def _mask(
    cu_seqlens_q: tuple[int, ...], cu_seqlens_k: tuple[int, ...], window: int | None, dtype: torch.dtype
) -> Tensor:
    with torch.inference_mode(False):
        blocks = []
        for (a, b), (c, d) in zip(
            itertools.pairwise(cu_seqlens_q), itertools.pairwise(cu_seqlens_k), strict=True
        ):
            behind = torch.arange(d - c - (b - a), d - c)[:, None] - torch.arange(d - c)
            blocks.append((behind >= 0) & (behind < (window or d - c)))
        return torch.block_diag(*blocks).to(dtype).log()
