"""A step that is captured, then checked against Python, and from then on replayed.

The step reads and writes tensors that stay where they are. Its Python does not run in a replay, so a Python
value is frozen and a replaced tensor is not seen. It must not read from the device or upload to it.
"""

import gc
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from regraft.engine.device import Graph, kernels_of
from regraft.engine.errors import is_out_of_memory, summarize
from regraft.engine.graphs.host_syncs import NotCapturable
from regraft.engine.isolation import dynamo_paused, save_rng
from regraft.engine.kernels.selfcheck import Mismatch

# Keys of the report.
CAPTURES, REPLAYS, OUT_OF_MEMORY = "recordings", "replayed steps", "recordings that ran out of memory"


class Step(Protocol):
    def __call__(self) -> Tensor: ...

    def save(self, before_replay: bool) -> Callable[[], None]:
        """Return a function that undoes the next step, so that it can run again."""

    def comparable(self, output: Tensor) -> Tensor:
        """A finite float32 copy of the output, with zeros where it means nothing."""


@dataclass
class Verdict:
    """Why a model's step is not captured again."""

    refusal: str = ""  # it does something that cannot be captured
    failure: str = ""  # a capture or a check went wrong


def capture(
    step: Callable[[], Tensor], device: torch.device, earlier: Graph | None = None, purpose: str = "decoding"
) -> tuple[Graph, Tensor]:
    """Capture a step that has run before, and run it once. Raises NotCapturable if it syncs with the host.

    The new graph shares its memory with the `earlier` one, and overwrites whatever that one has let go of.
    """

    def with_its_own_casts() -> Tensor:
        # A weight that autocast has cached would be read long after the cache has let it go.
        torch.clear_autocast_cache()
        try:
            # Dynamo would skip the first run, and then compile for a new number of rows in the capture.
            with dynamo_paused():
                return step()
        finally:
            torch.clear_autocast_cache()

    if (make_graph := kernels_of(device).capture) is None:
        raise NotCapturable("the device has no CUDA graphs")
    # Collecting an old graph would end this capture, and take the workspace that it uses.
    collects = gc.isenabled()
    gc.disable()
    try:
        return make_graph(with_its_own_casts, device, earlier, purpose)
    finally:
        if collects:
            gc.enable()


class GraphRunner:
    """Runs the successive steps of one KV cache. After any failure they all run from Python."""

    def __init__(
        self, device: torch.device, tolerance: float, verdict: Verdict, counts: Counter[str]
    ) -> None:
        self.is_enabled = True
        self._device, self._tolerance, self._verdict, self._counts = device, tolerance, verdict, counts
        self._graph: Graph | None = None
        self._closed: Graph | None = None
        self._is_checked = False

    @property
    def has_graph(self) -> bool:
        return self._graph is not None

    @property
    def is_replaying(self) -> bool:
        return self._is_checked

    def run_ahead(self) -> Callable[[], Tensor]:
        """Start the next replay. Call the function for its output, before anything touches the step."""
        assert self._graph is not None and self._is_checked
        self._counts[REPLAYS] += 1
        return self._graph.replay_ahead()

    def run(self, step: Step, capture_pays: bool) -> Tensor:
        """The step's output, in a tensor that the next step may overwrite."""
        if self._graph is not None and self._is_checked:
            self._counts[REPLAYS] += 1
            return self._graph.replay()
        if self._graph is None and not (self.is_enabled and capture_pays):
            return step()
        undo: list[Callable[[], None]] = []
        try:
            undo += save_rng(self._device), step.save(before_replay=self._graph is not None)
            if self._graph is not None:
                return self._check(self._graph, step, undo)
            self._graph, output = capture(step, self._device, self._closed)
            self._closed = None
            self._counts[CAPTURES] += 1
            return output
        except NotCapturable as refusal:
            self._verdict.refusal = str(refusal)
        except Mismatch as mismatch:
            self._verdict.failure = str(mismatch)
        except Exception as error:  # a capture can fail in any way; a fault of the model will show again
            if is_out_of_memory(error):  # the next generation may have enough
                self._counts[OUT_OF_MEMORY] += 1
            else:
                self._verdict.failure = f"capturing it failed ({summarize(error)})"
        self.disable()
        for restore in undo:
            restore()
        return step()

    def drop_graph(self) -> None:
        """Call it before a tensor that the step uses is moved."""
        graph, self._graph, self._is_checked = self._graph, None, False
        if graph is not None:
            graph.close()
            self._closed = graph

    def drop_broken_graph(self) -> None:
        """Call it after the user's code has run."""
        if self._graph is not None and not self._graph.is_intact():
            self.drop_graph()

    def disable(self) -> None:
        """Capture no more, and give all memory back."""
        self.drop_graph()
        self.is_enabled, self._closed = False, None

    def _check(self, graph: Graph, step: Step, undo: list[Callable[[], None]]) -> Tensor:
        """On the step after the captured one, so that a frozen value shows. Dropout draws the same twice."""
        replayed = step.comparable(graph.replay())
        for restore in undo:
            restore()
        with graph.same_branches():
            output = step()
        wanted = step.comparable(output)
        spread = (wanted - wanted.mean(-1, keepdim=True)).abs().mean()
        error = float((replayed - wanted).abs().mean() / spread.clamp(min=1e-12))
        if not error <= self._tolerance:
            raise Mismatch(f"a replayed step differs from the model's own by {error:.1e} of its spread")
        self._is_checked = True
        return output
