"""What a tiny batch cannot show about a model, read from its configuration."""

import inspect
import math
import re
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from regraft.core import state
from regraft.engine import adapters, models

# Settings by which attention changes beyond some length, other than a plain sliding window.
_LENGTH_SETTING = re.compile(
    r"window_size|attention_window|attention_chunk|local_att|index_topk|floor_scale|sparse_block|_block_size$"
)
_DROPOUT_RATE = re.compile(r"dropout|layerdrop|jitter_noise")


@dataclass(frozen=True)
class Traits:
    window: int | None = None
    packs_up_to: float = math.inf  # tokens in a packed pass, or in a padded row
    plain_positions_up_to: float = math.inf  # beyond it, a token's absolute position may count
    rope_follows_length: bool = False  # frequencies depend on the largest position in the batch
    has_experts: bool = False
    has_convolutions: bool = False
    has_dropout: bool = False
    draws_per_pass: bool = False  # LayerDrop does even at a rate of zero, so it needs stock's passes

    def width_matters(self, width: int) -> bool:
        """Whether a batch this wide has frequencies of its own. At the limit it keeps the last one's."""
        return self.rope_follows_length and width >= self.plain_positions_up_to


class _Known(dict[Hashable, Traits | None]):
    """One model's traits, for each state of its settings."""


def of(model: nn.Module) -> Traits | None:
    """The traits of a model under any wrappers, or None if they cannot be read."""
    if (language_model := models.language_model(model)) is None:
        return None
    known, key = state.part(language_model, _Known), settings(language_model)
    if key not in known:
        try:
            known[key] = read(language_model)
        except Exception:  # the probe fails in the same way, and tells the user
            known[key] = None
    return known[key]


def settings(language_model: Any) -> Hashable:
    """Changes when the user changes a loaded model's config. Trainers switch `use_cache` all the time."""
    own = vars(language_model.config.get_text_config())
    return repr([(name, own[name]) for name in own if name != "use_cache" and not name.startswith("_")])


def layer_configs(config: Any) -> list[Any]:
    """The text config, or one for each layer where they differ. There the whole config raises when read."""
    config = config.get_text_config()
    return list(config.per_layer_config) if getattr(config, "is_heterogeneous", False) else [config]


def passing_obstacle(model: nn.Module) -> str | None:
    """What rules a fast pass out for now, though the probe, with dropout and noise off, saw nothing."""
    embeddings = models.language_model(model).get_input_embeddings()
    if embeddings.training and any(hasattr(part, "neftune_noise_alpha") for part in embeddings.modules()):
        return "NEFTune scales its noise by the padded length. Unset neftune_noise_alpha"
    return adapters.obstacle(model)


def read(model: Any) -> Traits:
    config = model.config.get_text_config()
    settings = list(_flattened(config.to_dict()))
    numbers = [(name, value) for name, value in settings if type(value) in (int, float) and value > 0]
    limits = [value for name, value in numbers if _LENGTH_SETTING.search(name)]
    original = [value for name, value in numbers if name == "original_max_position_embeddings"]
    follows = any(n in ("rope_type", "type") and v in ("dynamic", "longrope", "su") for n, v in settings)
    if follows:
        original += [one.max_position_embeddings for one in layer_configs(config)]
        rotaries = [module for module in model.modules() if "Rotary" in type(module).__name__]
        if not all("position_ids" in inspect.signature(module.forward).parameters for module in rotaries):
            limits += original
    windows = [getattr(one, "sliding_window", None) for one in layer_configs(config)]
    window = windows[0] if len(set(map(repr, windows))) == 1 else None
    if window is None:  # the probe cannot shrink windows that are set layer by layer
        limits += [size for size in windows if isinstance(size, int) and size > 0]
    return Traits(
        window=window if isinstance(window, int) and window > 0 else None,
        packs_up_to=min(limits, default=math.inf),
        plain_positions_up_to=min(original, default=math.inf),
        rope_follows_length=follows,
        has_experts=any("experts" in name and value > 1 for name, value in numbers),
        has_dropout=any(map(drops_out, model.modules())),
        draws_per_pass=any("layerdrop" in name for name, _ in settings),
        has_convolutions=any(isinstance(module, nn.Conv1d) for module in layers(model).modules()),
    )


def layers(model: Any) -> nn.ModuleList:
    """The decoder's layers; empty if they cannot be told from a vision tower's."""
    count = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    for root in (model.get_decoder() if hasattr(model.config, "text_config") else model, model):
        for module in root.modules():
            if isinstance(module, nn.ModuleList) and len(module) == count:
                return module
    return nn.ModuleList()


def drops_out(module: nn.Module) -> bool:
    """Many layers keep a rate and call the function, which TRL's `disable_dropout` does not reach."""
    if isinstance(module, nn.Dropout):
        return module.p > 0
    rates = (value for name, value in vars(module).items() if _DROPOUT_RATE.search(name))
    return any(type(rate) is float and rate > 0 for rate in rates)


def _flattened(config: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in config.items():
        if isinstance(value, dict) and name != "quantization_config":
            yield from _flattened(value)
        elif not isinstance(value, dict | list):
            yield str(name), value
