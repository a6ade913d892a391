"""How one model is scored: the probe's findings."""

import math
from dataclasses import dataclass
from typing import Literal

from regraft.engine.attention.packed import WindowRule
from regraft.engine.attention.windows import no_window
from regraft.engine.head.softmax import LogitTransform
from regraft.engine.layers.fusion import Recipe
from regraft.engine.media.packed import Treatment
from regraft.engine.mixing.mixers import Mixer
from regraft.engine.traits import Traits

Tier = Literal["packed", "rows", "stock"]


@dataclass(frozen=True)
class Plan:
    tier: Tier
    traits: Traits
    reason: str = ""  # why the tier is no better
    sharded: bool = False
    vocabulary: int = 0
    tolerance: float = 0.0  # the relative error that rounding alone stays under
    transform: LogitTransform = LogitTransform()  # noqa: RUF009 (frozen)
    window_of: WindowRule = no_window
    positions: Literal["either", "padded", "unpadded"] = "padded"  # whether left padding counts
    mixers: tuple[Mixer, ...] = ()
    lone_rows_see_padding: bool = False  # some mixers ignore the mask of a batch of one
    media: Treatment | None = None
    trims_last_layer: bool = False
    fusion: Recipe = Recipe()  # noqa: RUF009 (frozen)
    trims_columns: bool = False
    replaces_linears: bool = False  # in generation
    replays: bool = False
    decodes_up_to: float = math.inf

    def counts_padding(self, width: int) -> bool:
        if self.positions == "either":
            return width > self.traits.plain_positions_up_to
        return self.positions == "padded"
