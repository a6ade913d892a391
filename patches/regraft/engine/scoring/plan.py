"""How one model is run: the probe's findings."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal

from regraft.engine.attention.bidirectional import BidirectionalRule
from regraft.engine.attention.dispatch import WindowRule, no_window
from regraft.engine.kernels.fusion import FusionPlan
from regraft.engine.kernels.logprobs import LogitTransform
from regraft.engine.model.info import ModelInfo
from regraft.engine.packing.recurrent import RecurrentLayer
from regraft.engine.packing.tokenwise import TokenwiseModules

Tier = Literal["packed", "rows", "stock"]


@dataclass(frozen=True)
class MediaPlan:
    """What a model does with one kind of batch that has images or token types."""

    kind: Hashable
    has_mrope: bool = False
    bidirectional: BidirectionalRule | None = None


@dataclass(frozen=True)
class Plan:
    tier: Tier
    info: ModelInfo
    reason: str = ""  # why the tier is no better
    is_sharded: bool = False
    vocabulary: int = 0
    tolerance: float = 0.0  # the relative error that rounding alone stays under
    transform: LogitTransform = LogitTransform()  # noqa: RUF009 (frozen)
    window_of: WindowRule = no_window
    positions: Literal["either", "padded", "unpadded"] = "padded"  # whether left padding counts
    recurrent_layers: tuple[RecurrentLayer, ...] = ()
    lone_rows_see_padding: bool = False  # some recurrent layers ignore the mask of a batch of one
    tokenwise: TokenwiseModules | None = None  # these take packed tokens when attention needs padded rows
    pads_attention: bool = False  # it always needs them, for `reason`
    media: MediaPlan | None = None
    trims_last_layer: bool = False
    fusion: FusionPlan = FusionPlan()  # noqa: RUF009 (frozen)
    trims_columns: bool = False
    # For generation.
    replaces_linears: bool = False
    fuses_decoding: bool = False
    uses_graphs: bool = False
    max_decoded_length: float = math.inf

    def counts_padding(self, width: int) -> bool:
        """Whether a token's position includes its row's left padding, in a batch this wide."""
        if self.positions == "either":
            return width > self.info.max_plain_position
        return self.positions == "padded"
