"""A model's sizes, read from its modules and their weights. No weight is loaded."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import nn

from regraft.engine.model import info
from regraft.tools.plan import weights
from regraft.tools.plan.settings import Settings
from regraft.tools.plan.weights import Weights

_TRACED_TOKENS = 256  # a whole number of every state-space layer's chunks


@dataclass(frozen=True)
class Attention:
    queries: int
    keys: int
    window: int | None


@dataclass(frozen=True)
class Shape:
    """Counts of numbers, unless named as bytes. Widths are for one token in the widest layer."""

    weights: Weights
    layer_matrices: int
    ties_head: bool

    layers: int
    vocabulary: int
    hidden: int
    attention: tuple[Attention, ...]  # of each layer that has it
    recurrent_layers: int  # convolution and state-space modules
    recurrent_bytes: float | None  # that one keeps for its backward pass; None if that could not be traced
    inner: int  # of the MLP; with experts, of all that one token visits
    inner_kept: int  # how many tensors of that width the activation keeps for the backward pass
    norms: int  # the inputs of all norms
    attention_inputs: tuple[tuple[str, int], ...]  # each trained projection's owner and input width
    mlp_inputs: tuple[tuple[str, int], ...]
    max_packed_tokens: float
    sees_images: bool

    @property
    def queries(self) -> int:
        return max((layer.queries for layer in self.attention), default=0)

    @property
    def keys(self) -> int:
        return max((layer.keys for layer in self.attention), default=0)


def measure(config: Any, settings: Settings, scores_rows: bool = False) -> Shape:
    """Raises ValueError for a model that is no decoder of layers."""
    model = weights.build(config, settings, scores_rows)
    layers, table = info.decoder_layers(model), model.get_input_embeddings()
    if not len(layers):
        raise ValueError(f"the layers of a {config.model_type} model were not found, so it is not estimated")
    head = model.get_output_embeddings()
    text = config.get_text_config()
    hidden = text.hidden_size
    stored = text.to_dict()  # as an attribute, a setting that varies by layer raises
    stored |= {alias: stored[name] for alias, name in text.attribute_map.items() if name in stored}
    attention = [_attention(module, hidden) for layer in layers for module in _attending(layer)]
    recurrent_layers = [module for layer in layers for module in _recurrent(layer)]
    sample = next((layer for layer in reversed(layers) if _attending(layer)), layers[-1])
    attending = {module for parent in _attending(sample) for module in parent.modules()}
    projections = [(path, module, module in attending) for path, module in _linears(sample)]
    gated = any("gate" in name or "w3" in name for name, _ in sample.named_parameters())
    norms = [
        name.rpartition(".")[2] for name, part in sample.named_modules() if "Norm" in type(part).__name__
    ]
    widest = max(attention, key=lambda layer: layer.queries, default=Attention(0, 0, None))
    found: dict[str, Any] = {
        "layer_matrices": sum(weight.numel() for weight in layers.parameters() if weight.ndim > 1),
        "ties_head": head is not None and head.weight is table.weight and not settings.use_peft,
        "recurrent_bytes": _kept_bytes(recurrent_layers[0], hidden, settings) if recurrent_layers else 0,
        "inner": max(_inner(layer, hidden, stored) for layer in layers),
        "max_packed_tokens": info.read(model).max_packed_tokens,
    }
    weighed = weights.weigh(model, settings, scores_rows)
    trained = [
        (in_attention, (path.rpartition(".")[0], _sides(module)[0]))
        for path, module, in_attention in projections
        if ".experts." not in path
        and (not settings.use_peft or hasattr(sample.get_submodule(path), "lora_A"))
    ]
    return Shape(
        weights=weighed,
        layers=len(layers),
        vocabulary=len(table.weight if head is None else head.weight),
        hidden=hidden,
        attention=tuple(attention),
        recurrent_layers=len(recurrent_layers),
        inner_kept=3 if gated else 4 if stored.get("activation_function") == "gelu_new" else 1,
        norms=sum({"q_norm": widest.queries, "k_norm": widest.keys}.get(name, hidden) for name in norms),
        attention_inputs=tuple(entry for in_attention, entry in trained if in_attention),
        mlp_inputs=tuple(entry for in_attention, entry in trained if not in_attention),
        sees_images=getattr(config, "vision_config", None) is not None,
        **found,
    )


def _attending(layer: nn.Module) -> list[nn.Module]:
    named = (part for part in layer.children() if "Attention" in type(part).__name__)
    return [part for part in named if part not in _recurrent(layer)]


def _recurrent(layer: nn.Module) -> list[nn.Module]:
    return [part for part in layer.children() if any(isinstance(m, nn.Conv1d) for m in part.modules())]


def _linears(module: nn.Module) -> list[tuple[str, nn.Module]]:
    return [pair for pair in module.named_modules() if isinstance(pair[1], nn.Linear | transformers.Conv1D)]


def _sides(linear: Any) -> tuple[int, int]:
    """The widths of its input and of its output."""
    rows, columns = linear.weight.shape
    return (columns, rows) if isinstance(linear, nn.Linear) else (rows, columns)


def _attention(module: nn.Module, hidden: int) -> Attention:
    """The output projection reads all heads, and the module says how many of them share a key."""
    sides = [_sides(linear) for _, linear in _linears(module)]
    queries = next(
        (width for width, output in reversed(sides) if output == hidden and width != hidden), hidden
    )
    window = getattr(module, "sliding_window", None)
    keys = queries // getattr(module, "num_key_value_groups", 1)
    return Attention(queries, keys, window if isinstance(window, int) else None)


def _inner(layer: nn.Module, hidden: int, stored: dict[str, Any]) -> int:
    """The input widths of the MLP's projections that lead back to the residual stream."""
    others = {module for part in (*_attending(layer), *_recurrent(layer)) for module in part.modules()}
    dense, experts = {}, []
    for path, linear in _linears(layer):
        width, output = _sides(linear)
        if linear in others or output != hidden:
            continue
        if ".experts." in path:
            experts.append(width)
        else:
            dense[path.rpartition(".")[0]] = width
    fused = [w for name, w in layer.named_parameters() if w.ndim == 3 and "expert" in name]
    experts += [weight[0].numel() // hidden for weight in fused]
    if not experts:
        return sum(dense.values())
    counts = [getattr(module, "top_k", None) for module in layer.modules()]
    counts += [stored.get(name) for name in ("num_experts_per_tok", "top_k_experts")]
    visited = next((count for count in counts if isinstance(count, int)), 1)
    return sum(dense.values()) + visited * (min(experts) + hidden)  # each visit copies the token, in and out


def _kept_bytes(module: nn.Module, hidden: int, settings: Settings) -> float | None:
    """For each token, by running it on the meta device. Such modules keep many times their widths."""
    own = {weight.untyped_storage() for weight in module.parameters()}
    kept = set()
    dtype = getattr(torch, settings.dtype)
    tokens = torch.empty(1, _TRACED_TOKENS, hidden, dtype=dtype, device="meta", requires_grad=True)

    def keep(tensor: torch.Tensor) -> torch.Tensor:
        kept.add(tensor.untyped_storage())
        return tensor

    try:
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            module(tokens)
    except Exception:  # a kernel or a branch on values fails there, in any way
        return None
    return sum(storage.nbytes() for storage in kept - own) / _TRACED_TOKENS
