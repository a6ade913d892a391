"""From the narrow model's counts and host times to a step's seconds on an H100. This is a model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from regraft.emulation.counting import Counts
from regraft.engine.attention.bucketed import Bucket
from regraft.engine.memory import DEFAULT_SHARE
from regraft.engine.scoring.buckets import Demand
from regraft.engine.scoring.cost_model import Sizes
from regraft.tools.bench.launches import narrow
from regraft.tools.bench.launches.assumptions import Assumptions
from regraft.tools.bench.launches.host_time import BETWEEN
from regraft.tools.bench.launches.sides import Side
from regraft.tools.bench.launches.steps import Lengths, PackedText, Preferences, Rollouts, Step
from regraft.tools.bench.shapes import Shape

# Attention runs forward, and backward at 2.5 times the cost.
_TRAINED_ATTENTION = 3.5
# Sampling reads or writes a float32 for each logit about twelve times.
_LOGIT_BYTES = 48


class Batches(NamedTuple):
    """What one forward pass computes, for each of several micro-batches."""

    tokens: Lengths  # through the layers
    pairs: Lengths  # of a query and a key
    scored: Lengths  # tokens through the head


@dataclass(frozen=True)
class Predictor:
    side: Side
    counts: Mapping[str, Counts]  # by part
    host_launches: Mapping[str, float]  # by part: its host time, in launches of the plain side
    shape: Shape
    assumed: Assumptions

    def step_seconds(self, step: Step) -> float:
        """With generation and the optimizer. Reward functions and vLLM's weight sync are left out."""
        between = self._host(BETWEEN, self.assumed.launch_seconds)
        if isinstance(step, Rollouts):
            return between + self._grpo(step)
        return between + (self._dpo(step) if isinstance(step, Preferences) else self._sft(step))

    def batches(self, prompts: Lengths, completions: Lengths, width: float | None = None) -> Batches:
        """`prompts` is [batches, prompts, 1], and `completions` [batches, prompts, completions of each]."""
        rows, scored = prompts + completions, completions.sum((1, 2))
        if self.side is Side.PATCHED:
            pairs = (prompts**2 / 2).sum((1, 2)) + (completions * (prompts + completions / 2)).sum((1, 2))
            return Batches(prompts.sum((1, 2)) + scored, pairs, scored)
        widths = np.maximum(rows.max((1, 2)), width or 0)
        # Flash attention skips padding and the future. SDPA, given a mask, skips nothing.
        pairs = (rows**2 / 2).sum((1, 2)) if self.side is Side.TUNED else rows[0].size * widths**2
        return Batches(rows[0].size * widths, pairs, scored)

    def _grpo(self, step: Rollouts) -> float:
        prefix, lengths = "dropout_" * step.dropout, step.completions()
        prompts, groups = np.full((step.groups, 1, 1), float(step.prompt)), lengths.T[:, None]
        # Stock sorts a step's rows by length, and pads each micro-batch to its own longest.
        trained = groups if self.side is Side.PATCHED else lengths.reshape(groups.shape)
        seconds = self._training(f"{prefix}grpo", self.batches(prompts, trained), vllm=step.vllm)
        if not (step.vllm or self.side is Side.TUNED):
            copies = 1 if self.side is Side.PATCHED else step.generations
            return seconds + self._prefill(prefix, step, copies) + self._decoding(prefix, step)
        # TRL scores vLLM's completions once more, before it sorts them, for importance sampling.
        rescoring = self._scoring(
            f"{prefix}no_grad", self.batches(prompts, groups, step.prompt + step.longest)
        )
        return seconds + rescoring.sum() + self._vllm(step)

    def _dpo(self, step: Preferences) -> float:
        steps = np.reshape(self.batches(*step.lengths()), (3, -1, step.accumulation)).transpose(1, 0, 2)
        return float(np.mean([self._training("dpo", Batches(*one), references=1) for one in steps]))

    def _sft(self, step: PackedText) -> float:
        tokens = np.array([float(step.tokens)])
        pairs = tokens * (step.document / 2 if self.side in (Side.TUNED, Side.PATCHED) else step.tokens)
        return self._training("dropout_" * step.dropout + "packed_sft", Batches(tokens, pairs, tokens))

    def _training(self, part: str, batches: Batches, references: int = 0, vllm: bool = False) -> float:
        """Of one optimizer step's micro-batches."""
        if self.side is not Side.PATCHED:
            host = self._host(part, self.assumed.launch_seconds)
            return np.maximum(self._trained(part, batches, references, recomputes=True), host).sum()
        sizes, largest = self._sizes, int(batches.tokens.max())
        peak = self.shape.weight_bytes + largest * sizes.pass_bytes(sizes.layer_bytes, with_gradients=True)
        spare = int(
            DEFAULT_SHARE * max(0, self.assumed.gpu_bytes * (1 - vllm * self.assumed.vllm_share) - peak)
        )
        most, seconds, first = sizes.most_tokens(spare, largest, sizes.layer_bytes, True), 0.0, 0
        while first < len(batches.tokens):
            count = int((batches.tokens[first:].cumsum() < most + 1).sum())
            joined = Batches(*np.array(batches)[:, first : first + count].sum(1, keepdims=True))
            seconds += self._own_pass(part, joined, references, spare, largest, may_hold=not vllm)
            # TRL's loss waits for the pass, so the GPU idles while the other micro-batches take theirs.
            seconds += (count - 1) * self._host(
                f"{narrow.JOINED}_dpo", self.assumed.launch_seconds, layers=False
            )
            first += count
        return seconds

    def _own_pass(
        self, part: str, work: Batches, references: int, spare: int, stock_tokens: int, may_hold: bool
    ) -> float:
        sizes, tokens, launch = self._sizes, int(work.tokens[0]), self.assumed.launch_seconds
        need = Bucket(tokens, 1, 0, tokens)
        bucket = Demand(sizes.host_bound_tokens, 0).serving(need, [need.rounded(1)])
        held = bucket and 2 * bucket.tokens * sizes.pass_bytes(sizes.layer_bytes, True, keeps_all=True)
        if bucket and held and may_hold and held <= spare:
            device = self._trained(part, work._replace(tokens=np.array([float(bucket.tokens)])), references)
            return device[0] + self._host(f"{narrow.REPLAYED}_dpo", launch, layers=False)
        share = (sizes.layers - sizes.kept_layers(spare, tokens, stock_tokens)) / (sizes.layers - 1)
        again = f"{narrow.RECOMPUTED}_{part}"
        kept, recomputed = self._trained(part, work, references), self._trained(again, work, references, True)
        launches = max(1, self.counts[again]["launches"]) / max(1, self.counts[part]["launches"])
        host = self._host(part, launch) * (1 + share * (launches - 1))
        return max(host, (kept + share * (recomputed - kept))[0])

    def _trained(self, part: str, batches: Batches, references: int, recomputes: bool = False) -> Lengths:
        """TRL's head computes the logits again in its backward pass, and regraft's frozen head does not."""
        head = (2 if self.side is Side.PATCHED else 3) + references
        repeats = np.array([1 + references, _TRAINED_ATTENTION + recomputes + references, head])
        return self._device(part, Batches(*(repeats[:, None] * batches)))

    def _scoring(self, part: str, batches: Batches) -> Lengths:
        return np.maximum(self._device(part, batches), self._host(part, self.assumed.decoding_launch_seconds))

    def _device(self, part: str, work: Batches) -> Lengths:
        counts, shape, assumed = self.counts[part], self.shape, self.assumed
        flops = counts["flops"] * shape.layer_weights / narrow.SHAPE.layer_weights
        moved = counts["bytes"] * _activations(shape) / _activations(narrow.SHAPE)
        token = (flops / assumed.product_flops + moved / assumed.memory_bytes) / counts["tokens"]
        pair = 4 * shape.queries * shape.layers / assumed.attention_flops
        # The softmax reads each logit, and writes it or its gradient.
        scored = 2 * shape.head_weights / assumed.product_flops + 4 * shape.vocabulary / assumed.memory_bytes
        kernels = counts["kernels"] * self._depth * assumed.kernel_seconds
        return work.tokens * token + work.pairs * pair + work.scored * scored + kernels

    def _prefill(self, prefix: str, step: Rollouts, copies: int) -> float:
        rows = np.array([float(copies * step.groups)])
        work = Batches(rows * step.prompt, rows * step.prompt**2 / 2, rows)
        return self._scoring(f"{prefix}no_grad", work).sum()

    def _decoding(self, prefix: str, step: Rollouts) -> float:
        assumed, counts = self.assumed, self.counts[f"{prefix}token"]
        if self.side is Side.PATCHED:
            capture = assumed.capture_steps * self._host(f"{prefix}no_grad", assumed.decoding_launch_seconds)
            sampling = counts["launches"] - 1  # the other launch is the replay
            kernels = (counts["kernels"] - sampling) * self._depth + sampling
            logits = _LOGIT_BYTES * step.completions().size * self.shape.vocabulary / assumed.decoding_bytes
            prompts = step.prompt * step.completions().max(0).sum()  # until its group's last row ends
            token = self._replay(step, kernels, prompts) + logits
            return capture + step.longest * max(token, assumed.sampling_seconds)
        # Ended rows go on, and the cache is copied for each new token: two readings and one writing.
        cached = 3 * step.completions().size * (step.prompt + np.arange(float(step.longest)))
        device = self._reading(cached) + counts["kernels"] * self._depth * assumed.kernel_seconds
        return np.maximum(device, self._host(f"{prefix}token", assumed.decoding_launch_seconds)).sum()

    def _vllm(self, step: Rollouts) -> float:
        """The same on every side. Its adapters are merged, and it computes each prompt once."""
        prefill = 2 * self.shape.layer_weights * step.groups * step.prompt / self.assumed.product_flops
        kernels, prompts = (
            self.assumed.vllm_layer_kernels * self.shape.layers,
            step.prompt * step.completions().sum(),
        )
        return prefill + step.longest * (self._replay(step, kernels, prompts) + self.assumed.sampling_seconds)

    def _replay(self, step: Rollouts, kernels: float, prompt_tokens: float) -> float:
        """The mean until the longest row ends. Only the rows that go on have their cache read."""
        mean_cached = (prompt_tokens + (step.completions() ** 2 / 2).sum()) / step.longest
        return float(self._reading(mean_cached)) + kernels * self.assumed.graph_kernel_seconds

    def _reading(self, cached_tokens: Lengths) -> Lengths:
        read = self.shape.token_bytes + cached_tokens * self.shape.cache_bytes
        return read / self.assumed.decoding_bytes

    def _host(self, part: str, launch_seconds: float, layers: bool = True) -> float:
        """With `layers`, the part's time grows with their number."""
        return self.host_launches[part] * (self._depth if layers else 1) * launch_seconds

    @property
    def _sizes(self) -> Sizes:
        shape = self.shape
        widths = shape.vocabulary, shape.hidden, shape.queries, shape.keys, shape.mlp
        return Sizes(shape.layers, *widths, stored=2, checkpoints=True)

    @property
    def _depth(self) -> float:
        return self.shape.layers / narrow.LAYERS


def _activations(shape: Shape) -> int:
    """What a token's bytes between the matmuls are taken to grow with."""
    return shape.layers * (shape.hidden + shape.queries + shape.mlp)
