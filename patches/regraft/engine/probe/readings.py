"""Run a model on a tiny batch, and leave it, its gradients and the random state as they were."""

import inspect
import math
import random
import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import TypeGuard

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from regraft.core.changes import overriding, overriding_all
from regraft.engine.attention import dispatch, flex
from regraft.engine.device import autocasts, uses_tf32
from regraft.engine.errors import Unsupported, summarize
from regraft.engine.isolation import CPU, dynamo_paused, save_rng, watching_draws
from regraft.engine.kernels.logprobs import LogitTransform, Request
from regraft.engine.model import info, user_hooks
from regraft.engine.model.distributed import is_sharded
from regraft.engine.model.protocols import LanguageModel, Output
from regraft.engine.model.structure import is_container
from regraft.engine.model.wrappers import eval_overrides, unwrap
from regraft.engine.scoring import classifier, scorer
from regraft.engine.scoring.batch import Batch
from regraft.engine.scoring.forward import plain_options
from regraft.engine.scoring.plan import Plan

# Digits are tokens by their place in a sample of the vocabulary, dots are padding, and letters are scored.
# Two rows share a prompt, and a third begins like them further left.
_ROWS = ("..012345abc.", "..012345de..", "01234678fgh.", ".....987ijk.")
RIGHT_PADDED_ROWS = ("012345abcd.", "012345efg..", "987hijk....")
_SCORED_COLUMNS = 5  # the last ones, which predict all the letters
_ALPHABET = ".0123456789abcdefghijkxyz"
_DRAWING = re.compile(r"rand|uniform|normal_?$|exponential|multinomial|bernoulli|gumbel")
SMALL_WINDOW = 4
HALF_TOLERANCE, FLOAT32_TOLERANCE = 0.1, 5e-4
HALF_LAST_BIT = 2**-7  # of bfloat16

Result = tuple[Tensor, Tensor | None]  # log-probs, and the balancing loss


@dataclass(frozen=True)
class TrainersHead:
    """The trainer's own way to score a batch, where that is not through the model's logits."""

    score: Callable[[nn.Module, Batch], Result]  # its log-probs are [rows, width - 1]
    temperature: float


@dataclass(frozen=True)
class Reading:
    log_probs: Tensor  # of the scored tokens
    gradient: Tensor | None  # for the input embeddings, which every layer's backward pass shapes
    aux_loss: Tensor | None
    leverage: Tensor | None = None  # how each log-prob moves with the scale of the logits


@contextmanager
def undisturbed(
    model: nn.Module, device: torch.device, keeps_mode: bool = False
) -> Iterator[Callable[[], bool]]:
    """Dropout, compiling and the user's hooks are off inside; random state, modes and buffers come back.

    The model is in evaluation mode, unless it `keeps_mode`. Gives a function that says if it has drawn
    random numbers.
    """
    if flex.NAME in dispatch.implementations(model):
        flex.install()
    modules = [module for module in model.modules() if module._buffers or not is_container(module)]
    buffers = [(m, name, b, b.clone()) for m in modules for name, b in m._buffers.items() if _is_state(b)]
    # Dynamic RoPE remembers the longest batch so far.
    lengths = [
        (m, name, vars(m)[name]) for name in ["max_seq_len_cached"] for m in modules if name in vars(m)
    ]
    calm = info.without_dropout(modules) if keeps_mode else eval_overrides(model)
    restore_rng = save_rng(device)
    try:
        with (
            dynamo_paused(),
            user_hooks.hidden(model, modules),
            overriding_all([*calm, *lengths]),
            watching_draws(modules, device) as has_drawn,
        ):
            yield has_drawn
    finally:
        restore_rng()
        for module, name, buffer, before in buffers:
            module._buffers[name] = buffer
            buffer.data.copy_(before)


def _is_state(buffer: Tensor | None) -> TypeGuard[Tensor]:
    """State that a forward pass changes is small. Large buffers are tables and quantised weights."""
    return type(buffer) is Tensor and buffer.numel() < 2**16 and buffer.is_contiguous() and not buffer.is_meta


@contextmanager
def as_if_trained(model: nn.Module) -> Iterator[None]:
    """Vary the vectors that are still constant.

    A norm of all ones commutes with RoPE and a gate of zeros hides its branch, but neither holds for their
    gradients, nor after the first step.
    """
    noise, tables = torch.Generator().manual_seed(0), [module._parameters for module in model.modules()]
    swapped = [(table, name, w) for table in tables for name, w in table.items() if _is_constant(w)]
    trained = [weight for _, _, weight in swapped if weight.requires_grad]
    try:
        for table, name, weight in swapped:
            change = torch.rand(weight.shape, generator=noise, device=CPU) / 2 - 0.25
            weight.requires_grad_(False)  # a layer may hold it in another place too
            table[name] = nn.Parameter(weight.detach() + change.to(weight), requires_grad=False)
        yield
    finally:
        for table, name, weight in swapped:
            table[name] = weight
        for weight in trained:
            weight.requires_grad_()


def _is_constant(weight: Tensor | None) -> TypeGuard[nn.Parameter]:
    if type(weight) is not nn.Parameter or weight.ndim > 1 or weight.is_meta:
        return False
    return weight.numel() > 0 and weight.is_floating_point() and bool(weight.min() == weight.max())


def small_windows(model: LanguageModel) -> AbstractContextManager[None]:
    """Shrink the sliding window until the tiny batch shows it.

    A layer's own copy gets another size than the config's, so that it shows which of the two counts. A user
    can change one of them at any time. The larger of the two stays the larger.
    """
    owners = {id(c): c for m in model.modules() for c in (m, vars(m).get("config")) if c is not None}
    windowed = [owner for owner in owners.values() if type(vars(owner).get("sliding_window")) is int]
    in_config = vars(model.config.get_text_config()).get("sliding_window") or math.inf

    def size(owner: object) -> int:
        step = 2 if vars(owner)["sliding_window"] > in_config else -2
        return SMALL_WINDOW + step if isinstance(owner, nn.Module) else SMALL_WINDOW

    return overriding_all([(owner, "sliding_window", size(owner)) for owner in windowed])


def tiny_batch(
    model: LanguageModel, device: torch.device, rows: tuple[str, ...] = _ROWS, draw: int = 0
) -> Batch:
    """A batch with one token for each character. Each `draw` has the same shape, with other tokens."""
    size, alphabet = model.config.get_text_config().vocab_size, list(_ALPHABET)
    if draw:
        random.Random(draw).shuffle(alphabet)
    # The middle of the vocabulary, because special tokens sit at its ends.
    ids = torch.tensor([[(size // 3 + alphabet.index(sign)) % size for sign in row] for row in rows])
    attended = torch.tensor([[sign != "." for sign in row] for row in rows])
    scored = torch.tensor([[sign.isalpha() for sign in row] for row in rows])
    return Batch(ids.to(device), attended.long().to(device), scored.to(device))


@contextmanager
def seeing_autocast(module: nn.Module, device: torch.device) -> Iterator[list[bool]]:
    """Collect whether autocast is on at each call of the module. A wrapper may turn it on."""
    seen: list[bool] = []
    with module.register_forward_pre_hook(lambda *_: seen.append(autocasts(device))):
        yield seen


def nudged(embedded: Tensor, last_bit: float) -> Tensor:
    """Embeddings that differ in their last bit make every later layer round in another way."""
    places = torch.arange(embedded.shape[-1], device=embedded.device)
    return embedded * (1 + (places % 3 - 1) * last_bit).to(embedded.dtype)


def describe(failure: Exception) -> str:
    """The reason, or else the error with the last of the model's own functions that it passed through."""
    if isinstance(failure, Unsupported):
        return str(failure)
    frames = (frame for frame, _ in traceback.walk_tb(failure.__traceback__))
    own = [
        frame.f_code.co_qualname for frame in frames if ".modeling_" in frame.f_globals.get("__name__", "")
    ]
    return f"{own[-1] if own else 'the probe'} failed ({summarize(failure)})"


def tolerance(model: nn.Module, device: torch.device, has_autocast: bool) -> float:
    """The relative error that rounding alone stays well under."""
    if has_autocast or any(weight.dtype in (torch.float16, torch.bfloat16) for weight in model.parameters()):
        return HALF_TOLERANCE
    return 0.02 if uses_tf32(device) else FLOAT32_TOLERANCE


def relative_error(found: Tensor, wanted: Tensor, least_spread: float = 1e-12) -> float:
    """Against the spread of the wanted values. Means, so that one token's flipped expert does not decide."""
    found, wanted = found.float(), wanted.float()
    spread = (wanted - wanted.mean() if wanted.numel() > 1 else wanted).abs().mean()
    error = float((found - wanted).abs().mean() / spread.clamp(min=least_spread))
    return math.inf if math.isnan(error) else error


class _SeeingDraws(TorchFunctionMode):
    """The generator's state would not tell, since another thread may draw meanwhile."""

    has_drawn = False

    def __torch_function__(
        self, func: Callable, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        self.has_drawn |= bool(_DRAWING.match(getattr(func, "__name__", "")))
        return func(*args, **kwargs or {})


class Reader:
    """Reads one model on tiny batches, by its own code or by a plan."""

    def __init__(self, model: nn.Module, device: torch.device, aux_loss: bool, temperature: float) -> None:
        self.model, self.language_model, self.is_sharded = model, unwrap(model), is_sharded(model)
        self.device, self.aux_loss, self.temperature = device, aux_loss, temperature
        # A sharded model's backward pass would reduce gradients, so there only values are compared.
        self.gradients = self.checkpoints = torch.is_grad_enabled() and not self.is_sharded
        self.batch, self.has_autocast = self.drawn(0), False
        self.options = plain_options(self.language_model)

    def drawn(self, draw: int) -> Batch:
        return replace(tiny_batch(self.language_model, self.device, draw=draw), aux_loss=self.aux_loss)

    def own(self, draw: int = 0) -> Reading:
        """What the model computes by itself."""
        batch, entropies, options = self.drawn(draw), [], plain_options(self.language_model, self.aux_loss)
        if "logits_to_keep" in inspect.signature(type(self.language_model).forward).parameters:
            options["logits_to_keep"] = _SCORED_COLUMNS

        def compute() -> Result:
            output = self.model(input_ids=batch.input_ids, attention_mask=batch.attention_mask, **options)
            rows, columns = batch.scored[:, 1:].to(output.logits.device).nonzero(as_tuple=True)
            # With a wide vocabulary these can be a run's peak, so all the logits exist only once.
            places = (rows + 1) * output.logits.shape[1] + columns - batch.width
            picked, aux_loss = output.logits.flatten(0, 1).index_select(0, places), output.get("aux_loss")
            del output
            everything = (picked.float() / self.temperature).log_softmax(-1)
            entropies.append(torch.special.entr(everything.detach().exp()).sum(-1).to(self.device))
            targets = batch.input_ids[batch.scored].to(picked.device)
            return everything.gather(1, targets[:, None])[:, 0].to(self.device), aux_loss

        reading = self._measure(compute)
        return replace(reading, leverage=reading.log_probs + entropies[0])

    def own_steady(self) -> Reading:
        reading = self.own()
        if self.checkpoints and not torch.equal(reading.log_probs, self.own().log_probs):
            self.checkpoints = False  # these layers drop out whenever they checkpoint
            return self.own()
        return reading

    @torch.no_grad()
    def routes_at_random(self) -> bool:
        """Whether it draws random numbers in training, as PhiMoE's router does even without jitter."""
        training = [
            (module, "training", True) for module in info.decoder_layers(self.language_model).modules()
        ]
        with overriding_all(training), _SeeingDraws() as seen:
            self.model(
                input_ids=self.batch.input_ids, attention_mask=self.batch.attention_mask, **self.options
            )
        return seen.has_drawn

    def own_rounded_otherwise(self, draw: int = 0) -> Reading:
        embeddings = self.language_model.get_input_embeddings()
        with embeddings.register_forward_hook(lambda _, __, embedded: nudged(embedded, HALF_LAST_BIT)):
            return self.own(draw)

    def ours(self, plan: Plan, batch: Batch | None = None) -> Reading:
        chosen = batch or self.batch

        def compute() -> Result:
            scores = scorer.score(self.model, plan, chosen, Request(self.temperature))
            if scores.reason and plan.tier == "packed" and not plan.pads_attention:
                raise Unsupported(scores.reason)  # padded rows would agree, and prove nothing
            return scores["log_probs"][:, 1 - chosen.width :][chosen.scored[:, 1:]], scores.aux_loss

        return self._measure(compute)

    @torch.no_grad()
    def by_trainer(self, head: TrainersHead, draw: int) -> Reading:
        (log_probs, aux_loss), scored = head.score(self.model, self.drawn(draw)), self.batch.scored[:, 1:]
        return Reading(log_probs[:, -scored.shape[1] :].to(scored.device)[scored], None, aux_loss)

    @torch.no_grad()
    def transform(self) -> tuple[LogitTransform, int]:
        """Put known numbers in place of the head's output, and see what the model makes of them."""
        if (output_layer := self.language_model.get_output_embeddings()) is None:
            raise Unsupported("the model has no output layer")
        seen, widths, own_forward, tiny, huge = [], [], self.language_model.forward, 2.0**-14, 2.0**30

        def plant(_: nn.Module, __: object, raw: Tensor) -> Tensor:
            planted = torch.zeros_like(raw, dtype=torch.float32)
            widths.append(raw.shape[-1])
            planted[..., widths[0] // 3], planted[..., widths[0] // 3 + 1] = tiny, huge
            return planted

        def forward(*args: object, **kwargs: object) -> Output:
            output = own_forward(*args, **kwargs)
            seen.append(output.logits[0, -1])  # before a wrapper can round it
            return output

        with output_layer.register_forward_hook(plant), overriding(self.language_model, "forward", forward):
            ids = self.batch.input_ids[:1, -4:]
            self.model(input_ids=ids, attention_mask=torch.ones_like(ids), **self.options)
        if not seen:
            raise Unsupported("its adapter calls the model by a path of its own")
        first = min(widths, default=len(seen[0])) // 3  # the model may drop the logits that pad its head
        low, high = seen[0][first : first + 2].tolist()
        return LogitTransform(low / tiny, high if high < huge * low / tiny / 2 else None), len(seen[0])

    def _measure(self, compute: Callable[[], Result]) -> Reading:
        nudge: list[Tensor] = []

        def embed(_: nn.Module, args: tuple[Tensor, ...], embedded: Tensor) -> Tensor:
            self.has_autocast |= autocasts(self.device)
            if not self.gradients:
                return embedded
            if not nudge:
                nudge.append(torch.zeros(len(_ALPHABET), embedded.shape[-1], device=embedded.device))
            return embedded + nudge[0].requires_grad_()[args[0] % len(_ALPHABET)].to(embedded.dtype)

        with ExitStack() as stack:
            stack.enter_context(self.language_model.get_input_embeddings().register_forward_hook(embed))
            stack.enter_context(torch.set_grad_enabled(self.gradients))
            if self.gradients:  # no weight gets a gradient, so neither `.grad` nor a hook of DDP's is touched
                stack.callback(torch.clear_autocast_cache)
                for weight in [weight for weight in self.model.parameters() if weight.requires_grad]:
                    stack.callback(weight.requires_grad_(False).requires_grad_, True)
            if self.checkpoints:
                recomputing = [m for m in self.model.modules() if getattr(m, "gradient_checkpointing", False)]
                stack.enter_context(overriding_all([(m, "training", True) for m in recomputing]))
            log_probs, aux_loss = compute()
            if self.gradients:
                (log_probs * torch.linspace(1, 2, len(log_probs), device=self.device)).sum().backward()
        aux_loss = aux_loss.detach() if isinstance(aux_loss, Tensor) else None
        return Reading(log_probs.detach(), nudge[0].grad if nudge else None, aux_loss)


class ClassifierReader(Reader):
    """A sequence classifier's scores take the place of log-probs."""

    def transform(self) -> tuple[LogitTransform, int]:
        """The model's own head runs, so there is none to learn. Raises if the model cannot be probed."""
        config = self.language_model.config.get_text_config()
        if self.language_model.base_model is self.language_model:
            raise Unsupported("the model has no backbone apart from its head")
        if config.pad_token_id not in range(config.vocab_size):
            raise Unsupported("the model's config names no padding token. Set its pad_token_id")
        if (scores := self.own().log_probs).min() == scores.max():
            raise Unsupported("the model starts with one score for all texts, which shows the probe nothing")
        return LogitTransform(), 0

    def own(self, draw: int = 0) -> Reading:
        return self._read(None, self.drawn(draw))

    def ours(self, plan: Plan, batch: Batch | None = None) -> Reading:
        return self._read(plan if plan.tier == "packed" else None, batch or self.batch)

    def _read(self, plan: Plan | None, batch: Batch) -> Reading:
        """Each scored token ends a row. Every other row attends to a padding token after it."""
        rows, ends = (index[:, None] for index in batch.scored.nonzero(as_tuple=True))
        columns = torch.arange(batch.width, device=self.device)
        padding = self.language_model.config.get_text_config().pad_token_id
        mask = batch.attention_mask[rows, columns] * (columns <= ends)
        ids = batch.input_ids[rows, columns].masked_fill(mask == 0, padding or 0)
        texts = classifier.PooledBatch.of(self.language_model, ids, mask | (columns == ends + ends % 2))

        def compute() -> Result:
            if plan:
                output = classifier.classify(self.model, plan, texts)[0]
            else:
                output = self.model(input_ids=ids, attention_mask=texts.attention_mask, **self.options)
            return output.logits[:, 0].float().to(self.device), None

        return self._measure(compute)
