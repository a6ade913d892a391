"""Which size of pass is worth a CUDA graph. Every cost is in passes run from Python."""

from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field

from regraft.engine.attention.bucketed import Bucket

CAPTURE_COST = 10  # about six passes, and a margin
_LEAST_COST = 0.15  # of a replay whose kernels are all tiny
MOST_COST = 0.8  # a smaller gain would not make up for the filler tokens and the memory
_ROOM = 1.0, 1.25  # passes vary, and so far only a few may have been seen


@dataclass
class Demand:
    """The passes of one kind that a model has made, and how much longer its run goes on."""

    busy_tokens: float  # a replay of so many takes as long as a pass from Python
    steps_left: int
    steps: int = 1  # in which it has made them, over all its runs
    passes: int = 0
    recent: deque[Bucket] = field(default_factory=lambda: deque(maxlen=32))

    def cost(self, bucket: Bucket | None) -> float:
        return 1.0 if bucket is None else max(_LEAST_COST, bucket.tokens / self.busy_tokens)

    def serving(self, need: Bucket, captured: Collection[Bucket]) -> Bucket | None:
        """The smallest of these buckets that takes such a pass, and is faster than Python."""
        return min((x for x in captured if x.holds(need) and self.cost(x) <= MOST_COST), default=None)

    def worth_capturing(self, need: Bucket, captured: Collection[Bucket], steps_left: int) -> Bucket | None:
        """Count a pass. Returns a bucket for it, if the rest of the run is expected to repay a capture."""
        self.passes += 1
        self.steps, self.steps_left = self.steps + max(0, self.steps_left - steps_left), steps_left
        self.recent.append(need)
        if self.cost(self.serving(need, captured)) <= self.cost(need) + _LEAST_COST:
            return None
        costs = [(seen, self.cost(self.serving(seen, captured))) for seen in self.recent]

        def gain(bucket: Bucket) -> float:
            gains = (max(0.0, cost - self.cost(bucket)) for seen, cost in costs if bucket.holds(seen))
            return sum(gains) / len(costs)

        candidates = {
            bucket for most in {x.tokens for x in self.recent} for bucket in self._around(need, most)
        }
        candidates = {x for x in candidates if x not in captured and self.cost(x) <= MOST_COST}
        best = max(candidates, key=lambda bucket: (gain(bucket), bucket), default=None)
        coming = self.passes / self.steps * steps_left
        return best if best and gain(best) * coming >= CAPTURE_COST else None

    def _around(self, need: Bucket, most_tokens: int) -> list[Bucket]:
        smaller = [need, *(seen for seen in self.recent if seen.tokens <= most_tokens)]
        largest = Bucket(*map(max, zip(*smaller, strict=True)))
        return [bucket for room in _ROOM if (bucket := largest.rounded(room)).holds(need)]
