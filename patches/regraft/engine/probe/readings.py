"""Run a model on a tiny batch and leave it, its gradients and the random state as they were."""

import inspect
import math
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from regraft.core.changes import overriding, overriding_all
from regraft.engine import devices, models, user_code
from regraft.engine.attention import flex, routing
from regraft.engine.devices import compiling, selfcheck
from regraft.engine.head.softmax import LogitTransform, Request
from regraft.engine.scoring import passes, scorer
from regraft.engine.scoring.batch import Batch
from regraft.engine.scoring.plan import Plan
from regraft.engine.unsupported import Unsupported

# Digits are tokens by their place in a sample of the vocabulary, dots are padding, and letters are scored.
# Two rows share a prompt, and a third begins like them further left.
_ROWS = ("..012345abc.", "..012345de..", "01234678fgh.", ".....987ijk.")
_SCORED_COLUMNS = 5  # the last ones, which predict all the letters
_LETTERS = ".0123456789abcdefghijkxyz"
SMALL_WINDOW = 4
HALF_TOLERANCE = 0.1
FLOAT32_TOLERANCE = 5e-4


@dataclass(frozen=True)
class Reading:
    log_probs: Tensor  # of the scored tokens
    gradient: Tensor | None  # for the input embeddings, which every layer's backward pass shapes
    aux_loss: Tensor | None
    leverage: Tensor | None = None  # how each log-prob moves with the scale of the logits


@contextmanager
def undisturbed(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Dropout, compiling and the user's hooks are off inside; random state, modes and buffers come back."""
    if flex.NAME in routing.implementations(model):
        flex.install()
    buffers = [
        (m, name, b, b.clone()) for m in model.modules() for name, b in m._buffers.items() if _small(b)
    ]
    rewind = devices.random_rewinder(device)
    with (
        compiling.paused(),
        user_code.hidden(model),
        overriding_all(models.evaluating(model)),
    ):
        # Length-dependent RoPE remembers the longest batch so far.
        lengths = [(m, "max_seq_len_cached", vars(m).get("max_seq_len_cached")) for m in model.modules()]
        try:
            with overriding_all([change for change in lengths if change[2] is not None]):
                yield
        finally:
            rewind()
            for module, name, buffer, before in buffers:
                module._buffers[name] = buffer
                buffer.data.copy_(before)


def _small(buffer: Any) -> TypeGuard[Tensor]:
    """State that a forward pass changes is small. Large buffers are tables and quantised weights."""
    return type(buffer) is Tensor and buffer.numel() < 2**16 and buffer.is_contiguous() and not buffer.is_meta


@contextmanager
def as_if_trained(model: nn.Module) -> Iterator[None]:
    """Vary the vectors that are still constant. A norm of all ones commutes with RoPE and a gate of zeros
    hides its branch, but neither holds for their gradients, nor after the first step.
    """
    noise = torch.Generator().manual_seed(0)
    swapped = [
        (module._parameters, name, weight)
        for module in model.modules()
        for name, weight in module._parameters.items()
        if type(weight) is nn.Parameter and _is_constant(weight)
    ]
    try:
        for weights, name, weight in swapped:
            change = torch.rand(weight.shape, generator=noise, device="cpu") / 2 - 0.25
            weights[name] = nn.Parameter(weight.detach() + change.to(weight), requires_grad=False)
        yield
    finally:
        for weights, name, weight in swapped:
            weights[name] = weight


def _is_constant(weight: Tensor) -> bool:
    is_vector = weight.ndim <= 1 and weight.numel() > 0 and weight.is_floating_point() and not weight.is_meta
    return is_vector and bool(weight.min() == weight.max())


def small_windows(language_model: Any) -> Any:
    """Shrink the sliding window until the tiny batch shows it.

    A layer's own copy gets another size than the config's, so that it shows which of the two counts. A user
    can change one of them at any time. The larger of the two stays the larger.
    """
    owners = {id(c): c for m in language_model.modules() for c in (m, vars(m).get("config")) if c is not None}
    windowed = [owner for owner in owners.values() if type(vars(owner).get("sliding_window")) is int]
    in_config = vars(language_model.config.get_text_config()).get("sliding_window") or math.inf

    def size(owner: Any) -> int:
        if not isinstance(owner, nn.Module):
            return SMALL_WINDOW
        return SMALL_WINDOW + (2 if vars(owner)["sliding_window"] > in_config else -2)

    return overriding_all([(owner, "sliding_window", size(owner)) for owner in windowed])


def tiny_batch(
    language_model: Any, device: torch.device, rows: tuple[str, ...] = _ROWS, draw: int = 0, **more: Any
) -> Batch:
    """Each `draw` has the same shape, with the tokens in other places."""
    size, letters = language_model.config.get_text_config().vocab_size, list(_LETTERS)
    if draw:
        random.Random(draw).shuffle(letters)
    # The middle of the vocabulary, because special tokens sit at its ends.
    ids = torch.tensor([[(size // 3 + letters.index(letter)) % size for letter in row] for row in rows])
    attended = torch.tensor([[letter != "." for letter in row] for row in rows])
    scored = torch.tensor([[letter.isalpha() for letter in row] for row in rows])
    return Batch(ids.to(device), attended.long().to(device), scored.to(device), **more)


def describe(failure: Exception) -> str:
    if isinstance(failure, Unsupported):
        return str(failure)
    return f"the probe failed ({selfcheck.summary(failure)})"


def tolerance(language_model: Any, device: torch.device, autocasts: bool) -> float:
    """The relative error that rounding alone stays well under."""
    halves = any(weight.dtype in (torch.float16, torch.bfloat16) for weight in language_model.parameters())
    if halves or autocasts:
        return HALF_TOLERANCE
    return 0.02 if devices.rounds_float32(device) else FLOAT32_TOLERANCE


def relative_error(found: Tensor, wanted: Tensor, least_spread: float = 1e-12) -> float:
    """Against the spread of the wanted values. Means, so that one token's flipped expert does not decide."""
    found, wanted = found.float(), wanted.float()
    spread = (wanted - wanted.mean() if wanted.numel() > 1 else wanted).abs().mean()
    error = float((found - wanted).abs().mean() / spread.clamp(min=least_spread))
    return math.inf if math.isnan(error) else error


class Reader:
    """Reads one model on tiny batches, by its own code or by a plan."""

    def __init__(
        self, model: nn.Module, device: torch.device, gradients: bool, aux_loss: bool, temperature: float
    ) -> None:
        self.model, self.language_model = model, models.language_model(model)
        self.device, self.gradients, self.temperature = device, gradients, temperature
        self.batch = tiny_batch(self.language_model, device, aux_loss=aux_loss)
        self.checkpoints = gradients
        self.autocasts = False
        own_forward = type(self.language_model).forward
        self._keeps_some_logits = "logits_to_keep" in inspect.signature(own_forward).parameters

    def drawn(self, draw: int) -> Batch:
        return tiny_batch(self.language_model, self.device, draw=draw, aux_loss=self.batch.aux_loss)

    def own(self, draw: int = 0) -> Reading:
        """What the model computes by itself."""
        batch, entropies = self.drawn(draw), []

        def compute() -> tuple[Tensor, Tensor | None]:
            options = passes.quiet_options(self.language_model, batch.aux_loss)
            if self._keeps_some_logits:
                options["logits_to_keep"] = _SCORED_COLUMNS
            output = self.model(input_ids=batch.input_ids, attention_mask=batch.attention_mask, **options)
            scored = batch.scored[:, 1:].to(output.logits.device)
            # With a wide vocabulary these can be a run's peak, so all the logits exist only once.
            extra = output.logits.shape[1] - batch.input_ids.shape[1]
            rows, columns = scored.nonzero(as_tuple=True)
            places = rows * output.logits.shape[1] + columns + extra
            picked, aux_loss = output.logits.flatten(0, 1).index_select(0, places), output.get("aux_loss")
            del output
            everything = (picked.float() / self.temperature).log_softmax(-1)
            entropies.append(torch.special.entr(everything.detach().exp()).sum(-1).to(self.device))
            targets = batch.input_ids[batch.scored].to(picked.device)
            return everything.gather(1, targets[:, None])[:, 0].to(self.device), aux_loss

        reading = self._measure(compute)
        return replace(reading, leverage=reading.log_probs + entropies[0])

    def steady(self) -> Reading:
        reading = self.own()
        if self.checkpoints and not torch.equal(reading.log_probs, self.own().log_probs):
            self.checkpoints = False  # these layers drop out whenever they checkpoint
            return self.own()
        return reading

    def own_rounded_otherwise(self, draw: int = 0) -> Reading:
        """Embeddings that differ in their last bit make every later layer round in another way."""

        def flip(_: nn.Module, __: Any, embedded: Tensor) -> Tensor:
            places = torch.arange(embedded.shape[-1], device=embedded.device)
            return embedded * (1 + (places % 3 - 1) * 2**-7).to(embedded.dtype)

        with self.language_model.get_input_embeddings().register_forward_hook(flip):
            return self.own(draw)

    def ours(self, plan: Plan, batch: Batch | None = None) -> Reading:
        chosen = batch or self.batch

        def compute() -> tuple[Tensor, Tensor | None]:
            scores = scorer.score(self.model, plan, chosen, Request(self.temperature))
            return scores["log_probs"][:, 1 - chosen.scored.shape[1] :][chosen.scored[:, 1:]], scores.aux_loss

        return self._measure(compute)

    @torch.no_grad()
    def transform(self) -> tuple[LogitTransform, int]:
        """Put known numbers in place of the head's output, and see what the model makes of them."""
        if self.language_model.get_output_embeddings() is None:
            raise Unsupported("the model has no output layer")
        seen, widths = [], []
        whole, tiny, huge = self.language_model.forward, 2.0**-14, 2.0**30

        def plant(_: nn.Module, __: Any, raw: Tensor) -> Tensor:
            planted = torch.zeros_like(raw, dtype=torch.float32)
            widths.append(raw.shape[-1])
            planted[..., raw.shape[-1] // 3] = tiny
            planted[..., raw.shape[-1] // 3 + 1] = huge
            return planted

        def forward(*args: Any, **kwargs: Any) -> Any:
            output = whole(*args, **kwargs)
            seen.append(output.logits[0, -1])  # before a wrapper can round it
            return output

        with (
            self.language_model.get_output_embeddings().register_forward_hook(plant),
            overriding(self.language_model, "forward", forward),
        ):
            ids = self.batch.input_ids[:1, -4:]
            self.model(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                **passes.quiet_options(self.language_model),
            )
        if not seen:
            raise Unsupported("its adapter calls the model by a path of its own")
        size = len(seen[0])  # less than the head's width, if the model drops the rows that pad its head
        first = min(widths, default=size) // 3
        low, high = seen[0][first : first + 2].tolist()
        return LogitTransform(low / tiny, high if high < huge * low / tiny / 2 else None), size

    def _measure(self, compute: Callable[[], tuple[Tensor, Tensor | None]]) -> Reading:
        nudge: list[Tensor] = []

        def embed(_: nn.Module, args: Any, embedded: Tensor) -> Tensor:
            self.autocasts |= torch.is_autocast_enabled(self.device.type)
            if not self.gradients:
                return embedded
            if not nudge:
                nudge.append(torch.zeros(len(_LETTERS), embedded.shape[-1], device=embedded.device))
            return embedded + nudge[0].requires_grad_()[args[0] % len(_LETTERS)].to(embedded.dtype)

        with ExitStack() as stack:
            stack.enter_context(self.language_model.get_input_embeddings().register_forward_hook(embed))
            stack.enter_context(torch.set_grad_enabled(self.gradients))
            if self.gradients:
                stack.enter_context(self._frozen())
            if self.checkpoints:
                recomputing = [m for m in self.model.modules() if getattr(m, "gradient_checkpointing", False)]
                stack.enter_context(overriding_all([(m, "training", True) for m in recomputing]))
            log_probs, aux_loss = compute()
            if self.gradients:
                (log_probs * torch.linspace(1, 2, len(log_probs), device=self.device)).sum().backward()
        aux_loss = aux_loss.detach() if isinstance(aux_loss, Tensor) else None
        return Reading(log_probs.detach(), nudge[0].grad if nudge else None, aux_loss)

    @contextmanager
    def _frozen(self) -> Iterator[None]:
        """No weight gets a gradient, so neither `.grad` nor a hook of DDP's is touched."""
        trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        for weight in trained:
            weight.requires_grad_(False)
        try:
            yield
        finally:
            for weight in trained:
                weight.requires_grad_(True)
            torch.clear_autocast_cache()
