"""The steps of one generation on fixed buffers: run, recorded, checked, and from then on replayed."""

import dataclasses
from collections import Counter
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from regraft.engine import devices
from regraft.engine.devices import recording, selfcheck
from regraft.engine.devices.selfcheck import Mismatch
from regraft.engine.devices.vetting import Unrecordable
from regraft.engine.generation.fixed_cache import FixedCache
from regraft.engine.generation.stepping import Stepper

# A recording and its check cost about five eager steps, and each replay saves most of one.
PAYBACK_STEPS = 8
# In columns. Each growth means a new recording; each unused column costs memory and reads.
USUAL_GROWTH, _LEAST_GROWTH = 256, 32
_MOST_SPARE_BYTES = 2**29

OUT_OF_MEMORY = "recordings that ran out of memory"


@dataclasses.dataclass
class History:
    """What one generation tells the next. Recordings are not kept: weights and modes change in between."""

    steps: int = 0  # of the last one
    refusal: str = ""  # the model does something that cannot be recorded
    failure: str = ""  # a capture or a check went wrong


class ReplayedSteps:
    """The host does not wait in a step. It learns which rows have ended only when the cache must grow."""

    def __init__(
        self,
        stepper: Stepper,
        cache: FixedCache,
        prompts: Tensor,
        end_tokens: list[int],
        longest: int,
        tolerance: float,
        history: History,
    ) -> None:
        """`longest` is the most columns that there can be. `tolerance` is that of the check."""
        self.steps, self.counts = 0, Counter[str]()
        self._stepper, self._cache, self._history = stepper, cache, history
        self._width, self._longest, self._end_tokens = prompts.shape[1], longest, end_tokens
        self._tolerance, self._device = tolerance, prompts.device
        self._latest = prompts[:, -1:].clone()
        self._ends = devices.upload(np.array(end_tokens, dtype=np.int64), prompts.device)
        self._live = np.arange(len(prompts))
        self._live_index: Tensor | None = None  # while no row has been dropped
        self._recording: recording.Recording | None = None
        self._is_checked, self._may_record = False, True

    def __call__(self, input_ids: Tensor) -> Tensor:
        """The logits of the next token, [rows, 1, vocabulary]."""
        length = input_ids.shape[1]
        if length > self._cache.room:
            self._grow(input_ids)
        self._feed(input_ids)
        self.steps += 1
        self.counts["computed tokens"] += len(self._live)
        if self._recording is not None and self._is_checked:
            self.counts["replayed steps"] += 1
            return self._recording.replay()
        if self._recording is None and not self._recording_pays(length):
            return self._step()
        try:
            undo = self._saved()
        except torch.OutOfMemoryError:
            self.counts[OUT_OF_MEMORY] += 1
            self.stop_replaying()
            return self._step()
        try:
            return self._record() if self._recording is None else self._check(self._recording, undo)
        except Unrecordable as refusal:
            self._history.refusal = str(refusal)
        except Mismatch as mismatch:
            self._history.failure = str(mismatch)
        except torch.OutOfMemoryError:  # the next generation may have room
            self.counts[OUT_OF_MEMORY] += 1
        except Exception as error:  # a capture can fail in any way; a fault of the model will show again
            self._history.failure = f"recording it failed ({selfcheck.summary(error)})"
        self.stop_replaying()
        undo()
        return self._step()

    def stop_replaying(self) -> None:
        self._may_record = False
        self._drop_recording()

    def close(self) -> None:
        self._drop_recording()
        if self._longest - self._width > PAYBACK_STEPS:  # a trial of a few tokens says nothing
            self._history.steps = self.steps

    def _feed(self, input_ids: Tensor) -> None:
        self._latest.copy_(input_ids[:, -1:])
        self._cache.column.fill_(input_ids.shape[1] - 1)

    def _saved(self) -> Callable[[], None]:
        """A function that undoes this step, so that it can run again."""
        parts = [devices.random_rewinder(self._device), self._stepper.saved()]
        if self._recording is not None:  # a frozen replay writes where the step before it did
            parts.append(self._cache.saved_previous())

        def undo() -> None:
            for restore in parts:
                restore()

        return undo

    def _step(self) -> Tensor:
        cache, live = self._cache, self._live_index
        with cache.step():
            tokens = self._latest if live is None else self._latest[live]
            cache.ended |= (tokens == self._ends).any(1, keepdim=True)
            logits = self._stepper(tokens, cache.column - cache.starts)
        if live is None:
            return logits
        # Ended rows still draw, so the random stream is stock's; `generate` discards what they draw.
        return logits.new_zeros(len(self._latest), *logits.shape[1:]).index_copy_(0, live, logits)

    def _recording_pays(self, length: int) -> bool:
        """Not in the first step, which sets up what the others use."""
        left = min(self._cache.room, self._longest - 1) - length
        # Expect the last one's length, until far past it.
        if self.steps <= self._history.steps + PAYBACK_STEPS:
            left = min(left, self._history.steps - self.steps)
        return self._may_record and self.steps > 1 and left >= PAYBACK_STEPS

    def _record(self) -> Tensor:
        self._recording, logits = recording.record(self._step, self._device)
        self.counts["recordings"] += 1
        return logits

    def _check(self, recorded: recording.Recording, undo: Callable[[], None]) -> Tensor:
        """A token after the recorded one, so that a frozen value shows. Dropout draws the same twice."""
        replayed = self._going(recorded.replay())
        undo()
        logits = recording.as_recorded(self._step, self._device)
        finite = self._going(logits)
        spread = (finite - finite.mean(-1, keepdim=True)).abs().mean()
        error = float((replayed - finite).abs().mean() / spread.clamp(min=1e-12))
        if not error <= self._tolerance:
            raise Mismatch(
                f"a replayed step differs from the model's own by {error:.1e} of the logits' spread"
            )
        self._is_checked = True
        return logits

    def _going(self, logits: Tensor) -> Tensor:
        """A finite copy, with zeros for the rows that have ended."""
        live = logits if self._live_index is None else logits[self._live_index]
        return live.float().nan_to_num(0, 0, 0).masked_fill_(self._cache.ended[..., None], 0)

    def _grow(self, input_ids: Tensor) -> None:
        self._drop_recording()
        length, kept = input_ids.shape[1], None
        expected = max(self._history.steps * 9 // 8 - self.steps, self.steps // 2)
        affordable = _MOST_SPARE_BYTES // max(1, len(self._live) * self._cache.token_bytes)
        affordable = max(affordable, self._history.steps - self.steps)  # stock's cache has been that long
        growth = max(_LEAST_GROWTH, min(expected, affordable, max(USUAL_GROWTH, length // 4)))
        is_last = length + growth + growth // 4 >= self._longest
        room = max(self._longest, length) if is_last else length + growth
        if self.steps:
            written = input_ids[:, self._width :].cpu().numpy()[self._live]
            going = np.flatnonzero(~np.isin(written, self._end_tokens).any(1))
            # With every row ended the loop goes on only to keep step with other ranks.
            if 0 < len(going) < len(self._live):
                self._live = self._live[going]
                kept, self._live_index = devices.upload_all(self._device, going, self._live)
                self._stepper.keep(kept)
        self._cache.resize(room, kept)

    def _drop_recording(self) -> None:
        recorded, self._recording, self._is_checked = self._recording, None, False
        if recorded is not None:
            recorded.close()
