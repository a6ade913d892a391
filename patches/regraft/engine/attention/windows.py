"""The ways in which models say which layers have a sliding window. The probe finds which one holds."""

from typing import Any

from regraft.engine.attention.routing import Backend


def window_by_keyword(backend: Backend) -> int | None:
    return backend.options.get("sliding_window") or None


def window_by_config(backend: Backend) -> int | None:
    config: Any = backend.module.config
    kinds = getattr(config, "layer_types", None)
    if kinds and "sliding" not in kinds[backend.module.layer_idx]:
        return None
    return config.sliding_window


def window_by_both(backend: Backend) -> int | None:
    """The layer says whether it has a window, and the mask is made from the config."""
    config: Any = backend.module.config
    return window_by_keyword(backend) and config.sliding_window


def no_window(backend: Backend) -> None:
    return None


RULES = window_by_keyword, window_by_config, window_by_both, no_window
