"""The steps of one generation, each run from Python, on the rows that have not ended."""

from collections import Counter

import numpy as np
import torch
from torch import Tensor

from regraft.engine import devices
from regraft.engine.generation.live_cache import DecodingCache
from regraft.engine.generation.stepping import Stepper


class LiveSteps:
    def __init__(
        self,
        stepper: Stepper,
        cache: DecodingCache,
        starts: list[int],
        end_tokens: list[int],
        sharded: bool,
        device: torch.device,
    ) -> None:
        self.counts = Counter[str]()
        self._stepper, self._cache, self._starts, self._end_tokens = stepper, cache, starts, set(end_tokens)
        self._sharded, self._device = sharded, device
        self._live = list(range(len(starts)))  # in the cache's order
        self._index_live_rows()

    def __call__(self, input_ids: Tensor) -> Tensor:
        """The logits of the next token, [rows, 1, vocabulary]."""
        # Small operations start faster in inference mode. Gathered weights must outlive it.
        with torch.inference_mode(not self._sharded), torch.no_grad():
            latest, cache = input_ids[:, -1:], self._cache
            tokens = latest[:, 0].tolist()
            going = [tokens[row] not in self._end_tokens for row in self._live]
            # With every row ended the loop goes on only to keep step with other ranks, and ignores this.
            if any(going) and not all(going):
                self._drop_ended(going)
            cache.begin_step(min(self._starts[row] for row in self._live))
            logits = self._stepper(latest[self.live_index], self._position_offsets + cache.length)
            self.counts["computed tokens"] += len(self._live)
            # Ended rows still draw, so the random stream is stock's; `generate` discards what they draw.
            everyone = logits.new_zeros(len(tokens), *logits.shape[1:])
            return everyone.index_copy_(0, self.live_index.to(logits.device), logits)

    def _drop_ended(self, going: list[bool]) -> None:
        rows = sum(going)
        holes = [place for place in range(rows) if not going[place]]
        sources = [place for place in range(rows, len(going)) if going[place]]
        kept = np.arange(rows)
        kept[holes] = sources
        self._live = [self._live[place] for place in kept]
        self._stepper.keep(devices.upload(kept, self._device))
        self._cache.shrink(rows, sources, holes)
        self._index_live_rows()

    def _index_live_rows(self) -> None:
        offsets = np.array([[-1 - self._starts[row]] for row in self._live])
        self.live_index, self._position_offsets = devices.upload_all(
            self._device, np.array(self._live), offsets
        )
