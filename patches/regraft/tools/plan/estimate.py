"""The tensors that are alive at each high point of a patched training step, in bytes."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import torch

from regraft.engine.cpu import lm_head as cpu_head
from regraft.engine.device import kernels_of
from regraft.engine.scoring import cost_model, lm_head
from regraft.tools.plan.settings import DTYPE_BYTES, Settings
from regraft.tools.plan.shape import Shape
from regraft.trainers import TRAINERS

Parts = dict[str, float]

_DIVERGENCE_ROWS = 4096  # of a tile in TRL's distillation loss
_DIVERGENCE_TEMPORARIES = 9  # of a tile's size, where torch computes it


@dataclass(frozen=True)
class Passes:
    """What a trainer asks of the model for one example."""

    rows: int = 1  # which share their prompt
    has_reference: bool = True
    has_head: bool = True  # else the model gives one score for a row
    scores_prompt: bool = False
    has_teacher: bool = False


PASSES = {
    name: Passes(
        rows=2 if "rejected" in spec.columns else 1,
        has_reference=spec.has_reference,
        has_head=not spec.classifies,
        scores_prompt=not (spec.has_reference or spec.classifies or spec.samples),
        has_teacher=spec.has_teacher,
    )
    for name, spec in TRAINERS.items()
}


@dataclass(frozen=True)
class Job:
    trainer: str
    shape: Shape
    settings: Settings
    prompt: int  # every row is taken to be this long
    completion: int
    teachers: tuple["Job", ...] = ()  # each with its own shape, and the settings of its weights

    @property
    def samples(self) -> bool:
        return TRAINERS[self.trainer].samples

    def but(self, **settings: Any) -> "Job":
        return dataclasses.replace(self, settings=self.settings.but(**settings))


def peak(job: Job) -> tuple[str, Parts]:
    """The moment of the highest peak, and what is held then."""
    step = _Step(job)
    moments = {
        "the head": step.at_head(),
        "the backward pass": step.in_backward(),
        "the optimizer": step.at_update(),
    }
    if job.teachers:
        moments["the teacher's pass"] = step.in_teacher()
    if job.samples and not job.settings.use_vllm:
        moments["generation"] = step.in_generation()
    moment = max(moments, key=lambda name: sum(moments[name].values()))
    return moment, {name: size for name, size in (step.always() | moments[moment]).items() if size}


def passes_of(job: Job) -> tuple[cost_model.Sizes, int, int]:
    """The model's sizes, the packed tokens of one pass with gradients, and how many of those a step has."""
    step = _Step(job)
    rows = (
        job.settings.per_device_train_batch_size * job.settings.gradient_accumulation_steps * step.passes.rows
    )
    return step._sizes(), step.tokens, math.ceil(rows * (1 + step.joins) / step.rows)


class _Step:
    def __init__(self, job: Job) -> None:
        self.job, self.shape, self.settings = job, job.shape, job.settings
        self.stored = DTYPE_BYTES[job.settings.dtype]  # bytes of a weight, and of the residual stream
        self.computed = 2 if job.settings.autocasts else self.stored  # bytes of a matmul's result
        self.full = not job.settings.use_peft
        self.passes, self.weights = PASSES[job.trainer], job.shape.weights
        self.gradients = self.weights.trained_bytes
        self.accumulated = self.gradients if job.settings.gradient_accumulation_steps > 1 else 0
        self.packs = job.prompt + job.completion <= job.shape.max_packed_tokens
        self.rows, self.tokens = self._pass()
        self.scored = self.tokens if self.passes.scores_prompt else self.rows * job.completion
        stock_rows = job.settings.per_device_train_batch_size * self.passes.rows
        self.padded = stock_rows * (job.prompt + job.completion)
        # There may be no GPU to ask. The meta device gets an accelerator's default table of kernels.
        self.device = torch.device("cpu" if job.settings.use_cpu else "meta")
        self.joins = self._joins_kl_rows()
        if self.joins:
            self.rows, self.tokens, self.scored = 2 * self.rows, self.tokens + self.scored, 2 * self.scored

    def always(self) -> Parts:
        weights, settings = self.weights, self.settings
        needs_reference = settings.beta != 0 if self.job.samples else not settings.precompute_ref_log_probs
        has_reference = self.passes.has_reference and needs_reference and self.full
        state = settings.optimizer_bytes(weights.trained_bytes / weights.trained)
        return {
            "weights": weights.base_bytes + weights.adapter_bytes,
            "reference model": weights.base_bytes if has_reference else 0,
            "teacher": sum(teacher.shape.weights.base_bytes for teacher in self.job.teachers),
            "optimizer state": state * weights.trained,
        }

    def at_head(self) -> Parts:
        """At most, the last layer is not checkpointed, and computes its MLP for scored tokens alone."""
        last = self._mixing_kept() + self.scored * self._mlp_kept()
        if self.job.teachers and self.settings.gradient_checkpointing:  # distillation recomputes it
            last = self.tokens * self.shape.hidden * self.stored
        outputs = self.shape.hidden * (3 * self.tokens * self.stored + 3 * self.scored * self.computed)
        return {
            "gradients": self.accumulated,
            "activations": self._earlier_layers() + last + outputs + self._cached_prefixes(),
            "head": self._divergence() if self.job.teachers else self._head(),
        }

    def in_teacher(self) -> Parts:
        """The student's activations wait for their backward pass. A teacher holds one layer's at a time."""

        def one_layer(teacher: Job) -> float:
            shape, stored = teacher.shape, DTYPE_BYTES[teacher.settings.dtype]
            computed = 2 if self.settings.autocasts else stored
            tokens = self.rows * (teacher.prompt + teacher.completion)
            # A matrix is cast, or widened from its quantised form, for its matmul.
            matrix = shape.hidden * shape.inner * (computed != stored or teacher.settings.is_quantised)
            return tokens * (4 * shape.hidden * stored + 3 * shape.inner * computed) + matrix * computed

        return self.at_head() | {"head": 0, "teacher's layer": max(map(one_layer, self.job.teachers))}

    def in_backward(self) -> Parts:
        """In the first layer to be recomputed, or at the embeddings, when all gradients exist."""
        shape, matrix = self.shape, self.shape.vocabulary * self.shape.hidden * self.stored
        passing = self.tokens * (2 * shape.inner * self._adapter_bytes() + 2 * shape.hidden * self.stored)
        layer = self._mixing_kept() + self.tokens * self._mlp_kept() + passing
        last_layers: float = matrix * self.weights.trains_head
        last_layers += 2 * shape.layer_matrices / shape.layers * self.stored if self.full else 0
        if self.settings.is_quantised:  # each matrix is widened again for its matmul
            passing += shape.hidden * shape.inner * self.computed
        tied_part = matrix if self.full and shape.ties_head and self.accumulated else 0
        recomputes = self.settings.gradient_checkpointing
        early = self._earlier_layers() + (layer if recomputes else passing)
        moments: list[Parts] = [
            {"gradients": max(self.accumulated + tied_part, last_layers), "activations": early},
            {
                "gradients": self.gradients
                + tied_part
                - (matrix if self.full and not shape.ties_head and not self.accumulated else 0),
                "activations": layer,
            },
            {
                "gradients": self.gradients
                + (matrix if self.full and (shape.ties_head or self.accumulated) else 0)
                * (1 + shape.ties_head)
            },
        ]
        return max(moments, key=lambda parts: sum(parts.values()))

    def at_update(self) -> Parts:
        settings = self.settings
        if not settings.optim.startswith("adamw_torch") or "fused" in settings.optim:
            return {"gradients": self.gradients}
        # Unfused, AdamW makes temporaries: weight by weight on a CPU, and for all at once on a GPU.
        largest = self.weights.largest_trained_bytes
        return {
            "gradients": self.gradients,
            "optimizer scratch": 2 * largest if settings.use_cpu else self.gradients,
        }

    def in_generation(self) -> Parts:
        shape, settings, job = self.shape, self.settings, self.job
        rows = settings.generated_rows
        prompts = job.prompt * (math.ceil(rows / settings.num_generations) if self.packs else rows)
        computed = self.computed if self.full else self.stored  # PEFT generates outside autocast
        widths = sum(layer.keys for layer in shape.attention)
        token = widths * (self.stored + computed)  # rotation widens the keys again, until the first step
        if settings.use_cpu:
            longest = job.prompt + math.ceil(job.completion / 128) * 128
            cache = rows * max((job.prompt + 128) * token, longest * widths * 2 * computed)
            graph = 0
        else:  # the static cache, which grows one layer at a time
            longest = job.prompt + job.completion
            buffers = [min(layer.window or longest, longest) * layer.keys for layer in shape.attention]
            cache = rows * 2 * computed * (sum(buffers) + max(buffers, default=0))
            # A graph keeps one step's temporaries to itself.
            graph = rows * computed * (2 * shape.vocabulary + 4 * shape.inner + 8 * shape.hidden)
        prefill = prompts * (token + 4 * shape.inner * computed + 4 * shape.hidden * self.stored)
        if self.full:  # autocast keeps its copy of each trained weight
            copies = self.weights.count * self.computed if self.computed != self.stored else 0
        else:
            merges = self.computed == 4 and (not settings.use_cpu or 4 * self.weights.adapted <= 2**30)
            copies = 4 * self.weights.adapted if merges else 0
        return {
            "key-value cache": max(cache, prefill),
            "weight copies": copies,
            "recording": graph,
            "sampling": 7 * rows * shape.vocabulary * 4,
        }

    def _pass(self) -> tuple[int, int]:
        """The rows and the packed tokens of the largest pass with gradients."""
        job, settings = self.job, self.settings
        batch, group = settings.per_device_train_batch_size, settings.num_generations
        rows, prompts = self.passes.rows * batch, batch
        if not self.packs:
            prompts = rows
        elif job.samples and (settings.loss_type != "bnpo" or settings.generated_rows == batch):
            prompts = math.ceil((batch + group - math.gcd(batch, group)) / group)
            # Micro-batches of one group share a pass, while it is no larger than stock's.
            if batch < group and not self.shape.recurrent_layers:
                room = (batch * (job.prompt + job.completion) - job.prompt) // (batch * job.completion)
                rows = batch * max(1, min(room, settings.gradient_accumulation_steps, group // batch))
        return rows, prompts * job.prompt + rows * job.completion

    def _earlier_layers(self) -> float:
        shape = self.shape
        if self.settings.gradient_checkpointing:
            kept: float = self.tokens * shape.hidden * self.stored
        else:
            mixing = (
                len(shape.attention) * self._attention_kept()
                + shape.recurrent_layers * self._recurrent_kept()
            )
            kept = mixing / shape.layers + self.tokens * self._mlp_kept()
        # Autocast's copies of trained weights last through the forward pass; without checkpoints, all do.
        casts = self.computed != self.stored and not self.settings.gradient_checkpointing
        return (shape.layers - 1) * kept + (shape.layer_matrices * self.computed if casts else 0)

    def _mixing_kept(self) -> float:
        """What the widest layer keeps for its backward pass, apart from its MLP."""
        return max(self._attention_kept(), self._recurrent_kept())

    def _recurrent_kept(self) -> float:
        """A convolution or state-space module sees whole rows; the two norms of its layer, packed tokens."""
        if not self.shape.recurrent_layers:
            return 0
        norms = 2 * self.shape.hidden * (4 + (self.stored if self.full else 0))
        whole_rows = self.rows * (self.job.prompt + self.job.completion)
        return whole_rows * (self.shape.recurrent_bytes or 0) + self.tokens * norms

    def _attention_kept(self) -> float:
        shape = self.shape
        norms = shape.norms * (4 + (self.stored if self.full else 0))
        if self.settings.use_cpu:
            keys = self.tokens * shape.keys
        else:  # each segment has a copy of its path's keys; only a flash kernel takes them unrepeated
            paths = self.rows * self.job.prompt + self.tokens
            keys = paths * (shape.keys if self.computed == 2 else shape.queries)
        return self.tokens * (norms + self._inputs_kept(mlp=False)) + 2 * self.computed * (
            self.tokens * shape.queries + keys
        )

    def _mlp_kept(self) -> float:
        return self.shape.inner_kept * self.shape.inner * self.computed + self._inputs_kept(mlp=True)

    def _inputs_kept(self, mlp: bool) -> float:
        """A trained projection keeps its input: its own copy if it casts or drops, else the shared one."""
        inputs = self.shape.mlp_inputs if mlp else self.shape.attention_inputs
        if not self.full and self.settings.lora_dropout and not self.settings.disable_dropout:
            mask = self._adapter_bytes() if self.settings.use_cpu else 1
            return sum(width for _, width in inputs) * (self._adapter_bytes() + mask)
        casts = self.stored != self._adapter_bytes()
        return sum(width for _, width in (inputs if casts else set(inputs))) * self._adapter_bytes()

    def _adapter_bytes(self) -> int:
        """PEFT keeps adapters in float32, whatever the model's weights are."""
        return self.computed if self.full or self.settings.autocasts else 4

    def _joins_kl_rows(self) -> bool:
        """Whether KTO's pass with gradients scores them too."""
        if self.job.trainer != "kto" or self.shape.recurrent_layers or not self.packs:
            return False
        joint = cost_model.JointPass(self.padded, self.tokens + self.scored, 2 * self.scored, self.scored)
        return self._sizes().joins(self.device, joint)

    def _cached_prefixes(self) -> float:
        """The prompts' KV cache that KTO keeps for its KL rows, as far as it fits and pays."""
        if self.job.trainer != "kto" or self.shape.recurrent_layers or self.joins:
            return 0
        sizes, prompts = self._sizes(), self.rows * self.job.prompt
        cached = min(
            prompts, sizes.most_cached_tokens(self.padded, self.tokens, self.scored, True, trims=True)
        )
        cached = cached if sizes.repays_kv_reuse(self.device, cached) else 0
        return cached * len(self.shape.attention) * self.shape.keys * (self.stored + self.computed)

    def _sizes(self) -> cost_model.Sizes:
        shape = self.shape
        widths = shape.vocabulary, shape.hidden, shape.queries, shape.keys or 1, shape.inner
        return cost_model.Sizes(shape.layers, *widths, self.stored, self.settings.gradient_checkpointing)

    def _divergence(self) -> float:
        """TRL's own, in its backward pass. It has a float32 tile of each model's logits."""
        shape, rows = self.shape, min(self.scored, _DIVERGENCE_ROWS)
        columns = min(shape.vocabulary, lm_head.SLICE)
        # Triton's kernels work in place, and a matmul's result is narrow before it is copied there.
        copies = _DIVERGENCE_TEMPORARIES * 4 if self.settings.use_cpu else 2 * (self.computed == 2)
        tiles = rows * (2 * 4 * (columns if self.settings.use_cpu else lm_head.SLICE) + columns * copies)
        widest = max(each.shape.hidden * DTYPE_BYTES[each.settings.dtype] for each in self.job.teachers)
        gradient = 4 * shape.vocabulary * shape.hidden if self.weights.trains_head else 0
        return tiles + gradient + 2 * self.scored * widest

    def _head(self) -> float:
        if not self.passes.has_head:
            return 0
        shape, on_cpu, trained = self.shape, self.settings.use_cpu, self.weights.trains_head
        is_frozen = not (trained or self.weights.adapts_head)
        if (
            is_frozen
            and kernels_of(self.device).blocked_lm_head
            and cpu_head.suits(shape.vocabulary, self.computed)
        ):
            return min(self.scored, cpu_head.ROWS) * cpu_head.COLUMNS * self.computed
        own = self.scored // 2 if self.joins else self.scored
        rows = min(self.scored, lm_head.tile_rows(shape.vocabulary, self.device, own))
        # Triton's kernel works in place. Torch widens the logits to float32. Beside them it then holds a
        # trained head's softmax, or else their gradient, narrowed again for the matmul.
        widened, narrowed = (0, 0) if self.computed == 4 else (4, self.computed)
        copies = widened + (4 if trained else narrowed) if on_cpu else 0
        room = (
            self._sizes().freed_bytes(self.padded, self.tokens, with_gradients=True) - self._cached_prefixes()
        )
        row = shape.hidden * self.computed
        cast = lm_head.cast_rows(shape.vocabulary, row, self.device, room) * row
        gradient = 4 * shape.vocabulary * shape.hidden if trained else 0  # it adds up in float32
        tile = shape.vocabulary * rows * (self.computed + copies)
        return tile + gradient + (cast if self.computed != self.stored else 0)
