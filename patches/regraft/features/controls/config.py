"""Swap TRL's `GRPOConfig` for ours where a parser reads settings, and back where a checkpoint stores them.

Pickles of 0.1.0 look for `GRPOConfig` under this module's name.
"""

import copy
from collections.abc import Iterable

import trl

from regraft.controls import options
from regraft.controls.config import TRL_FIELDS, GRPOConfig


def with_controls(dataclass_types: type | Iterable[type] | None) -> list[type] | None:
    """What a parser is given, with `regraft.GRPOConfig` in place of TRL's."""
    if dataclass_types is None:
        return None
    kinds = list(dataclass_types) if isinstance(dataclass_types, Iterable) else [dataclass_types]
    ours = options.DEFAULTS.keys() - TRL_FIELDS
    if any(ours & set(getattr(kind, "__dataclass_fields__", ())) for kind in kinds):
        return kinds  # a flag cannot be declared twice, and the script's own meaning stands
    return [GRPOConfig if kind is trl.GRPOConfig else kind for kind in kinds]


def as_stock(args: object) -> object:
    """The same settings as TRL's own class, so that a checkpoint loads without regraft."""
    if not isinstance(args, GRPOConfig):
        return args
    stock = copy.copy(args)
    for name in options.DEFAULTS.keys() - TRL_FIELDS:
        delattr(stock, name)
    stock.__class__ = trl.GRPOConfig
    return stock
