"""The controls in a config file or on the command line, where TRL's parser reads them."""

from collections.abc import Iterable
from typing import Any

import trl

from regraft.features.controls import config, options


def with_controls(dataclass_types: Any) -> Any:
    """What a parser is given, with `regraft.GRPOConfig` in place of TRL's."""
    if dataclass_types is None:
        return None
    kinds = list(dataclass_types) if isinstance(dataclass_types, Iterable) else [dataclass_types]
    ours = options.DEFAULTS.keys() - config.TRL_FIELDS
    if any(ours & set(getattr(kind, "__dataclass_fields__", ())) for kind in kinds):
        return kinds  # a flag cannot be declared twice, and the script's own meaning stands
    return [config.GRPOConfig if kind is trl.GRPOConfig else kind for kind in kinds]
