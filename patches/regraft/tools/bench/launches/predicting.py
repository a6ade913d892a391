"""From the narrow model's counts to seconds on an H100. The counts are measured; these times are a model."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from regraft.engine.generation.replaying import USUAL_GROWTH
from regraft.engine.scoring import costs
from regraft.tools.bench.launches import narrow
from regraft.tools.bench.launches.counting import Counts
from regraft.tools.bench.shapes import Shape

WORKS = {"grpo": "GRPO without vLLM", "grpo-vllm": "GRPO's update with vLLM", "dpo": "DPO", "kto": "KTO"}
WORKS |= {"rloo": "RLOO without vLLM", "sft": "SFT", "reward": "Reward model"}
OTHER_MODELS = {"hybrid": "GRPO on a hybrid", "images": "GRPO with a picture"}
WORKS |= OTHER_MODELS


@dataclass(frozen=True)
class Assumptions:
    launch_seconds: float = 12e-6  # of the host's time
    kernel_seconds: float = 2e-6  # of the device's time, beyond the kernel's work
    product_flops: float = 650e12  # this and the next two are per second
    attention_flops: float = 250e12
    memory_bytes: float = 2.6e12
    recording_steps: int = 5  # what a recording costs, in eager decoding steps
    prompt: int = 500  # of GRPO and RLOO; the others' have from half of it to all of it
    completion: int = 256  # the longest; they have from a quarter of it
    picture: int = 256  # of the prompt's tokens
    tower_weights: float = 300e6  # as in ViT-L

    def sentences(self) -> list[str]:
        return [
            f"A launch takes {self.launch_seconds * 1e6:g} us of the host's time, and a kernel "
            f"{self.kernel_seconds * 1e6:g} us of the device's beyond its work. A pass takes as long as the "
            "slower of the two.",
            f"Products run at {self.product_flops / 1e12:g} TFLOP/s, attention at "
            f"{self.attention_flops / 1e12:g} TFLOP/s and memory at {self.memory_bytes / 1e12:g} TB/s.",
            f"A replay is one launch, and each recording costs {self.recording_steps} eager decoding steps.",
            f"GRPO and RLOO have one prompt of {self.prompt} tokens and {narrow.ROWS} completions of "
            f"{self.completion // 4} to {self.completion}. The others have {narrow.ROWS} prompts of "
            f"{self.prompt // 2} to {self.prompt}, with such completions.",
            "The hybrid is an LFM2 with a convolution in every other layer. A picture takes "
            f"{self.picture} of the prompt's tokens, and a tower of {self.tower_weights / 1e6:g}M weights "
            "with as many layers as the language model. Both generate without vLLM.",
        ]


@dataclass(frozen=True)
class Predictor:
    parts: Mapping[str, Counts]
    patched: bool
    shape: Shape
    assumed: Assumptions = Assumptions()
    attending: float = 1.0  # the share of layers
    pictures: int = 0  # that a pass encodes

    def step_seconds(self, work: str) -> float:
        if work in OTHER_MODELS:
            return self._for_model(work).step_seconds("grpo")
        if work in ("dpo", "kto"):
            return self._preference(work)
        if work in ("sft", "reward"):
            return self._without_reference(work)
        rows, prompt, mean = narrow.ROWS, self.assumed.prompt, self._mean_completion
        if self.patched:
            tokens, pairs = prompt + rows * mean, prompt**2 / 2 + rows * mean * (prompt + mean / 2)
        else:  # with a mask, SDPA skips nothing
            tokens, pairs = rows * self._longest_row, rows * self._longest_row**2
        update = self._pass(
            work.removesuffix("-vllm"), tokens, 4.5 * pairs, (2 if self.patched else 3) * rows * mean
        )
        if work != "grpo":  # TRL scores the completions once more, as the policy that sampled them
            update += self._pass("no_grad", tokens, pairs, rows * mean)
        if work == "grpo-vllm":
            return update
        copies = 1 if self.patched else rows
        return (
            update + self._pass("no_grad", copies * prompt, copies * prompt**2 / 2, rows) + self._decoding()
        )

    def _for_model(self, model: str) -> "Predictor":
        parts = {part: self.parts[f"{model}_{part}"] for part in ("token", "grpo", "no_grad")}
        if model == "hybrid":
            return replace(self, parts=parts, attending=0.5)
        # The narrow tower's share of the arithmetic is not a real one's, so only its launches are taken.
        for part in ("grpo", "no_grad"):
            text = {key: self.parts[part][key] for key in ("flops", "bytes", "tokens")}
            parts[part] = Counts({**parts[part], **text})
        return replace(self, parts=parts, pictures=1 if self.patched else narrow.ROWS)

    def _preference(self, work: str) -> float:
        rows, mean = narrow.ROWS, self._mean_completion
        tokens, pairs = self._from_data(completions=2)
        if work == "kto" and self.patched:
            return self._kto(tokens, pairs)
        products = 3 if self.patched else 4
        passes, scored = (5.5, 2 * products) if work == "dpo" else (4, products + 2)
        return self._pass(work, 2 * tokens, passes * pairs, scored * rows * mean)  # policy and reference

    def _kto(self, tokens: float, pairs: float) -> float:
        """As counted, the KL rows are in the pass of the batch's own. A wide policy gives them one more."""
        shape, added = self.shape, round(narrow.ROWS * self._mean_completion)
        widths = shape.vocabulary, shape.hidden, shape.queries, shape.keys, shape.mlp
        sizes = costs.Sizes(shape.layers, *widths, stored=2, checkpoints=True)
        joint = costs.JointPass(round(narrow.ROWS * self._widest), round(tokens), 2 * added, added)
        if sizes.joins(torch.device("cuda"), joint):
            return self._pass("kto", 2 * tokens, 5.5 * pairs, 6 * added)
        own, own_pairs = self._from_data(completions=1)
        lent = min(joint.prompts, sizes.most_keys(joint.padded, round(own), added, True, trims=True))
        # Of the four times that the counts take a token through the layers, three are the policy's.
        both = self._pass("kto", (3 * own + tokens) / 2, 4.5 * own_pairs + pairs, 4 * added)
        return both + self._pass("no_grad", own - lent, own_pairs, added)

    def _without_reference(self, work: str) -> float:
        tokens, pairs = self._from_data(completions=1 if work == "sft" else 2)
        products = 0 if work == "reward" else 2 if self.patched else 3
        return self._pass(work, tokens, 4.5 * pairs, products * narrow.ROWS * self._mean_completion)

    def _from_data(self, completions: int) -> tuple[float, float]:
        """The tokens of one pass, and its pairs of a query and a key, with so many completions a prompt."""
        rows, prompt, mean = narrow.ROWS, 0.75 * self.assumed.prompt, self._mean_completion
        if not self.patched:
            return completions * rows * self._widest, completions * rows * self._widest**2
        pairs = prompt**2 / 2 + completions * mean * (prompt + mean / 2)
        return rows * (prompt + completions * mean), rows * pairs

    def _pass(self, part: str, tokens: float, pairs: float, projected: float) -> float:
        """`pairs` of a query and a key, and tokens `projected` by the head, count at each computing."""
        counts, shape, assumed = self.parts[part], self.shape, self.assumed
        flops = counts["flops"] * shape.layer_weights / (narrow.LAYERS * 12 * narrow.HIDDEN**2)
        moved = (
            counts["bytes"] * self._depth * (shape.hidden + shape.queries + shape.mlp) / (5 * narrow.HIDDEN)
        )
        work = (flops / assumed.product_flops + moved / assumed.memory_bytes) * tokens / counts["tokens"]
        work += 4 * pairs * shape.queries * shape.layers * self.attending / assumed.attention_flops
        patches = self.pictures * assumed.picture * (1 if part == "no_grad" else 3)  # it has adapters too
        work += 2 * patches * assumed.tower_weights / assumed.product_flops
        work += 2 * projected * shape.head_weights / assumed.product_flops
        return self._slower(counts["launches"], counts["kernels"], work)

    def _decoding(self) -> float:
        launches, kernels = self.parts["token"]["launches"], self.parts["token"]["kernels"]
        reading = self.shape.token_bytes / self.assumed.memory_bytes
        seconds = self.assumed.completion * self._slower(launches, kernels, reading)
        if launches < kernels:  # it is replayed
            eager_steps = (
                recordings(self.assumed.prompt, self.assumed.completion) * self.assumed.recording_steps
            )
            seconds += eager_steps * self._slower(kernels, kernels, reading)
        return seconds

    def _slower(self, launches: int, kernels: int, work: float) -> float:
        host = launches * self._depth * self.assumed.launch_seconds
        return max(host, work + kernels * self._depth * self.assumed.kernel_seconds)

    @property
    def _depth(self) -> float:
        return self.shape.layers / narrow.LAYERS

    @property
    def _mean_completion(self) -> float:
        return 0.625 * self.assumed.completion

    @property
    def _widest(self) -> float:
        """The longest row of a batch."""
        return 0.93 * self._longest_row

    @property
    def _longest_row(self) -> int:
        return self.assumed.prompt + self.assumed.completion


def recordings(prompt: int, completion: int) -> int:
    """The decoder records again whenever its cache grows. This is after the first generation."""
    room, times = prompt, 0
    while room < prompt + completion:
        room, times = room + max(USUAL_GROWTH, room // 4), times + 1
    return times
