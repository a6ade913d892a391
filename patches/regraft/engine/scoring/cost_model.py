"""Whether an optimization repays its launches on this device, and how much memory it may use.

Without spare memory, whatever a pass keeps beyond stock's must fit in what packing has freed.
"""

from dataclasses import dataclass

import torch
from torch import nn

from regraft.core import state
from regraft.engine.device import kernels_of
from regraft.engine.kernels import fusion
from regraft.engine.model import info
from regraft.engine.model.protocols import Config, LanguageModel
from regraft.engine.model.wrappers import unwrap
from regraft.engine.scoring.lm_head import SLICE, TILE_TOKENS

# Assumed for an H100 in half precision. On a slower GPU arithmetic weighs more, so this errs towards stock.
_SECONDS_PER_LAUNCH = 12e-6
_SECONDS_PER_FUSED_LAUNCH = 30e-6  # more Python runs for each
_FLOPS, _BYTES_A_SECOND = 650e12, 2.6e12

# In each layer.
_PASS_LAUNCHES = 35  # a fused pass without gradients
_REUSE_LAUNCHES = 6  # keys and values are picked, picked again and joined

# Arithmetic is saved only while the device is the slower of the two, and launches cost only while it is not.
_MARGIN = 2


@dataclass(frozen=True)
class JointPass:
    """One packed pass in place of two of stock's, whose rows have the same prompts."""

    padded: int  # the tokens of stock's first pass
    tokens: int
    scored: int
    added: int  # the scored tokens of the second, which need no gradient
    with_gradients: bool = True
    trims: bool = True  # the last layer's MLP leaves the prompts out
    fused: frozenset[str] = frozenset(fusion.KINDS)

    @property
    def prompts(self) -> int:
        return max(0, self.tokens - self.scored)


@dataclass(frozen=True)
class Sizes:
    """Read from the model's config, because sharded and quantised weights hide their shapes."""

    layers: int
    vocabulary: int
    hidden: int
    queries: int
    keys: int
    inner: int  # of the MLP, over the experts that a token reaches
    stored: int  # bytes of a number in the residual stream
    checkpoints: bool

    def repays_extra_pass(self, device: torch.device, no_grad_tokens: int) -> bool:
        """Whether to make one more pass, so that these tokens have no backward pass."""
        return self._repays(device, no_grad_tokens * (1 + self.checkpoints), _PASS_LAUNCHES)

    def repays_kv_reuse(self, device: torch.device, tokens: int) -> bool:
        """Whether to keep these tokens' keys and values, so that a later pass does not compute them."""
        return self._repays(device, tokens, _REUSE_LAUNCHES)

    def joins(self, device: torch.device, joint: JointPass) -> bool:
        """Whether one pass is better than two, of which the second reuses what keys and values it can."""
        if not self._fits(device, joint):
            return False
        if not joint.with_gradients:
            return True
        alone = joint.tokens - joint.added, joint.scored - joint.added
        again = max(0, joint.prompts - self.most_cached_tokens(joint.padded, *alone, True, joint.trims))
        more = joint.added * (2 + self.checkpoints) - again  # the added tokens get a backward pass
        if not kernels_of(device).is_launch_bound:
            return more < 0
        return _MARGIN * self._seconds(more) <= _PASS_LAUNCHES * _SECONDS_PER_LAUNCH

    @property
    def layer_bytes(self) -> int:
        """What a fused layer keeps of a token for its backward pass, unless it is checkpointed."""
        return (4 * self.hidden + 3 * self.queries + 3 * self.keys + 3 * self.inner) * self.stored

    def pass_bytes(self, layer_bytes: int, with_gradients: bool, keeps_all: bool = False) -> int:
        """A token's share of a pass's peak."""
        if not with_gradients:
            return layer_bytes
        kept = self.hidden * self.stored if self.checkpoints and not keeps_all else layer_bytes
        return self.layers * kept + 2 * layer_bytes  # one layer's activations, and their gradients

    def most_tokens(self, spare: int, stock_tokens: int, layer_bytes: int, with_gradients: bool) -> int:
        """Of a pass. Once it keeps the GPU busy, more tokens gain less than keeping the activations does."""
        kept = spare // self.pass_bytes(layer_bytes, with_gradients, keeps_all=True)
        recomputed = stock_tokens + spare // self.pass_bytes(layer_bytes, with_gradients)
        return max(stock_tokens, kept, min(recomputed, self.host_bound_tokens))

    def kept_layers(self, spare: int, tokens: int, stock_tokens: int) -> int:
        """A prediction of how many of a pass's layers are not recomputed. The last one never is."""
        more = max(0, tokens - stock_tokens) * self.pass_bytes(self.layer_bytes, with_gradients=True)
        fitting = max(0, spare - more) // (tokens * self.layer_bytes)
        return min(self.layers, 1 + fitting) if self.checkpoints else self.layers

    @property
    def host_bound_tokens(self) -> int:
        """With fewer tokens than this, a GPU may finish a layer before the host has launched the next."""
        moving = (
            4 * self.layer_bytes / _BYTES_A_SECOND
        )  # what it keeps, and as much that it does not, each way
        return int(_PASS_LAUNCHES * _SECONDS_PER_FUSED_LAUNCH / (self._seconds(1) + moving))

    def kv_bytes(self, tokens: int) -> int:
        return tokens * self.layers * 2 * self.keys * self.stored

    def freed_bytes(self, padded: int, packed: int, with_gradients: bool) -> int:
        """The least that stock keeps for its backward pass and a packed pass does not.

        A pass without gradients cannot tell whether the policy checkpoints, so it assumes so.
        """
        kept = self.hidden * self.stored + (self._mlp_bytes if with_gradients and not self.checkpoints else 0)
        return max(0, padded - packed) * self.layers * kept

    def holds_last_layer(self, padded: int, packed: int, scored: int, freed: float) -> bool:
        """Whether the last layer's activations fit beside the head's tile, where stock holds only the tile.

        Stock's other peak is a recomputed layer, with gradients of at least half its size.
        """
        kept = packed * self.layer_bytes - max(0, packed - scored) * self._mlp_bytes
        tile = self._tile_bytes(scored)
        return kept + tile <= max(tile, 1.5 * padded * self.layer_bytes) + freed

    def most_cached_tokens(
        self, padded: int, packed: int, scored: int, with_gradients: bool, trims: bool
    ) -> int:
        """How many tokens' keys and values fit.

        They may also take the memory of one MLP's unscored tokens. With checkpoints, they are gone when stock
        peaks, recomputing a layer. Without, a pass that `trims` its last layer frees as much.
        """
        tile = self._tile_bytes(scored)
        spare = max(0, (padded - scored) * self._mlp_bytes - tile) if self.checkpoints or trims else 0
        return (self.freed_bytes(padded, packed, with_gradients) + spare) // self.kv_bytes(1)

    def _fits(self, device: torch.device, joint: JointPass) -> bool:
        """Under stock's peak, by what a layer holds beyond stock's."""
        excess = joint.tokens - joint.padded
        # In MLPs, at most. A reference's pass comes on top of the policy's last layer, so it counts more.
        layer = 2 if joint.with_gradients else 6
        in_layer = excess * self._mlp_bytes * (layer if excess > 0 else 1)
        if joint.with_gradients:
            if not kernels_of(device).looped_attention:  # each completion copies its prompt's keys and values
                width = self.keys if self.stored == 2 else self.queries  # only flash takes them unrepeated
                in_layer += joint.prompts * 2 * 2 * width * self.stored * (1 + self.checkpoints)
            spared = 2 * self.hidden * (fusion.NORMS in joint.fused) + self.inner * (
                fusion.MLPS in joint.fused
            )
            in_layer -= joint.padded * spared * 2
            if not self.checkpoints:
                in_layer *= self.layers
            elif in_layer + excess * self.layers * self.hidden * self.stored > 0:
                return False  # while a layer is computed again
        return in_layer <= joint.prompts * self._mlp_bytes * joint.trims

    @property
    def _mlp_bytes(self) -> int:
        """What a token's MLP keeps at least: three tensors, in half precision."""
        return 3 * self.inner * 2

    def _tile_bytes(self, scored: int) -> int:
        """The most that the LM head's logits take on a GPU. TRL's fused head takes no less."""
        return min(scored * min(self.vocabulary, SLICE), TILE_TOKENS * SLICE) * self.stored

    def _repays(self, device: torch.device, tokens: int, launches: int) -> bool:
        if not kernels_of(device).is_launch_bound:
            return tokens > 0
        return self._seconds(tokens) >= _MARGIN * launches * _SECONDS_PER_LAUNCH

    def _seconds(self, tokens: int) -> float:
        """Of one layer's forward pass."""
        return 2 * self.hidden * (2 * self.queries + 2 * self.keys + 3 * self.inner) * tokens / _FLOPS


def of(model: nn.Module) -> Sizes:
    """The sizes of a model under any wrappers."""
    language_model = unwrap(model)
    found, layer = state.part(language_model, _widths_and_first_layer, language_model)
    owners = layer, language_model.base_model  # older transformers has the switch on the decoder
    checkpoints = any(getattr(owner, "gradient_checkpointing", False) for owner in owners)
    return Sizes(**found, stored=language_model.dtype.itemsize, checkpoints=checkpoints)


def widths(config: Config) -> dict[str, int]:
    """The fields of `Sizes` that a config gives. Where layers differ, these are their means."""
    by_layer = [_layer_widths(one) for one in info.layer_configs(config)]
    return {name: sum(one[name] for one in by_layer) // len(by_layer) for name in by_layer[0]}


def _widths_and_first_layer(model: LanguageModel) -> tuple[dict[str, int], nn.Module | None]:
    return widths(model.config), next(iter(info.decoder_layers(model)), None)


def _layer_widths(config: Config) -> dict[str, int]:
    def setting(*names: str, default: int = 1) -> int:
        values = (getattr(config, name, None) for name in names)
        return next((value for value in values if type(value) is int and value > 0), default)

    hidden, heads = setting("hidden_size"), setting("num_attention_heads")
    size = setting("qk_head_dim", "head_dim", default=max(1, hidden // heads))
    inner = setting("moe_intermediate_size", "intermediate_size", "ffn_dim", default=2 * hidden)
    return {
        "layers": setting("num_hidden_layers"),
        "vocabulary": setting("vocab_size"),
        "hidden": hidden,
        "queries": heads * size,
        "keys": setting("num_key_value_heads", default=heads) * size,
        "inner": inner * setting("num_experts_per_tok", "top_k_experts"),
    }
