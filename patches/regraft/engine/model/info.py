"""What a tiny batch cannot show about a model, read from its config."""

import inspect
import math
import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from torch import nn
from torch.nn.modules.dropout import _DropoutNd

from regraft.core import state
from regraft.core.changes import Override
from regraft.engine.model import adapters
from regraft.engine.model.protocols import Config, LanguageModel
from regraft.engine.model.wrappers import find_language_model, unwrap

# Settings by which attention changes beyond some length, other than a plain sliding window.
_LENGTH_SETTING = re.compile(
    r"window_size|attention_window|attention_chunk|local_att|index_topk|floor_scale|sparse_block|_block_size$"
)
_DROPOUT_RATE = re.compile(r"dropout|layerdrop|jitter_noise")


@dataclass(frozen=True)
class ModelInfo:
    sliding_window: int | None = None
    max_packed_tokens: float = math.inf  # in a packed pass, or in a padded row
    max_plain_position: float = math.inf  # beyond it, a token's absolute position may count
    has_dynamic_rope: bool = False  # its frequencies depend on the largest position in the batch
    has_experts: bool = False
    has_convolutions: bool = False
    has_dropout: bool = False
    has_layerdrop: bool = False  # it draws in each pass even at a rate of zero, so it needs stock's passes

    def width_matters(self, width: int) -> bool:
        """Whether a batch this wide has frequencies of its own. At the limit it keeps the last batch's."""
        return self.has_dynamic_rope and width >= self.max_plain_position


class _BySettings(dict[Hashable, ModelInfo | None]):
    pass


def of(model: nn.Module) -> ModelInfo | None:
    """The info of a model under any wrappers, or None if it cannot be read."""
    if (language_model := find_language_model(model)) is None:
        return None
    known, key = state.part(language_model, _BySettings), settings_key(language_model)
    if key not in known:
        try:
            known[key] = read(language_model)
        except Exception:  # the probe fails in the same way, and tells the user
            known[key] = None
    return known[key]


def read(model: LanguageModel) -> ModelInfo:
    """As `of`, but read anew. It raises whatever the config raises."""
    settings = list(_flatten(model.config.get_text_config().to_dict()))
    numbers = [(name, x) for name, x in settings if isinstance(x, int | float) and x > 0 and x is not True]
    limits = [value for name, value in numbers if _LENGTH_SETTING.search(name)]
    original = [value for name, value in numbers if name == "original_max_position_embeddings"]
    is_dynamic = any(n in ("rope_type", "type") and v in ("dynamic", "longrope", "su") for n, v in settings)
    if is_dynamic:
        original += [config.max_position_embeddings for config in layer_configs(model.config)]
        rotaries = [module for module in model.modules() if "Rotary" in type(module).__name__]
        if not all("position_ids" in inspect.signature(module.forward).parameters for module in rotaries):
            limits += original
    windows = [getattr(config, "sliding_window", None) for config in layer_configs(model.config)]
    window = windows[0] if len(set(map(repr, windows))) == 1 else None
    if window is None:  # the probe cannot shrink windows that are set layer by layer
        limits += [size for size in windows if isinstance(size, int) and size > 0]
    return ModelInfo(
        sliding_window=window if isinstance(window, int) and window > 0 else None,
        max_packed_tokens=min(limits, default=math.inf),
        max_plain_position=min(original, default=math.inf),
        has_dynamic_rope=is_dynamic,
        has_experts=any("experts" in name and value > 1 for name, value in numbers),
        has_convolutions=any(isinstance(module, nn.Conv1d) for module in decoder_layers(model).modules()),
        has_dropout=any(map(drops_out, model.modules())),
        has_layerdrop=any("layerdrop" in name for name, _ in settings),
    )


def training_obstacle(model: nn.Module) -> str | None:
    """What rules a fast pass out for now, although the probe, in evaluation mode, saw nothing."""
    embeddings = unwrap(model).get_input_embeddings()
    if embeddings.training and any(hasattr(part, "neftune_noise_alpha") for part in embeddings.modules()):
        return "NEFTune scales its noise by the padded length. Unset neftune_noise_alpha"
    return adapters.obstacle(model)


def settings_key(model: LanguageModel) -> Hashable:
    """A value that changes when the user changes the config. Trainers switch `use_cache` all the time."""
    own = vars(model.config.get_text_config())
    return repr([(name, own[name]) for name in own if name != "use_cache" and not name.startswith("_")])


def layer_configs(config: Config) -> list[Config]:
    """The text config, or one for each layer where they differ. There the whole config raises when read."""
    config = config.get_text_config()
    return list(config.per_layer_config) if getattr(config, "is_heterogeneous", False) else [config]


def decoder_layers(model: LanguageModel) -> nn.ModuleList:
    """The decoder's layers. The list is empty if they cannot be told from a vision encoder's."""
    count = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    for root in (model.get_decoder() if hasattr(model.config, "text_config") else model, model):
        for module in root.modules():
            if isinstance(module, nn.ModuleList) and len(module) == count:
                return module
    return nn.ModuleList()


def drops_out(module: nn.Module) -> bool:
    """Whether it has dropout. Many layers keep only a rate, which TRL's `disable_dropout` does not reach."""
    if isinstance(module, nn.Dropout):
        return module.p > 0
    rates = (value for name, value in vars(module).items() if _DROPOUT_RATE.search(name))
    return any(type(rate) is float and rate > 0 for rate in rates)


def without_dropout(modules: Sequence[nn.Module]) -> list[Override]:
    """Overrides that set each rate to zero, in the layers and in their configs."""
    configs = {id(config): config for module in modules if (config := vars(module).get("config")) is not None}
    overrides: list[Override] = [(m, "p", 0.0) for m in modules if isinstance(m, _DropoutNd)]
    owners = [*modules, *filter(lambda config: hasattr(config, "__dict__"), configs.values())]
    for name in filter(_DROPOUT_RATE.search, set().union(*map(vars, owners))):
        rates = ((owner, vars(owner).get(name)) for owner in owners)
        overrides += [(owner, name, 0.0) for owner, rate in rates if type(rate) is float and rate > 0]
    return overrides


def _flatten(config: dict[str, object]) -> Iterator[tuple[str, object]]:
    for name, value in config.items():
        if isinstance(value, dict) and name != "quantization_config":
            yield from _flatten(value)
        elif not isinstance(value, dict | list):
            yield str(name), value
