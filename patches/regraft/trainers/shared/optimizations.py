"""The optimizations that every trainer has."""

from functools import partial

from regraft.trainers.spec import Optimization, UserCode
from regraft.upstream.sources import HOOKS

TRLS_HEAD = "add_fused_lm_head()"  # the head that ours replaces, and its settings
_SEES_HEAD = UserCode.AT_HEAD, UserCode.TWICE_DIFFERENTIATING
SEES_PACKING = *_SEES_HEAD, UserCode.IN_LAYERS


def scoring(
    patch: str, methods: tuple[str, ...], alone: tuple[str, ...] = ()
) -> tuple[Optimization, Optimization]:
    """Both rely on the methods that call the model or read what it returns. Packing needs the head too."""
    methods = (*methods, TRLS_HEAD)
    alone = (*alone, HOOKS)
    both = partial(Optimization, patch=patch, methods=methods, alone=alone)
    return (
        both(name="the tiled head", voided_by=_SEES_HEAD, events=("packed", "rows")),
        both(name="packing", voided_by=SEES_PACKING, events=("packed",)),
    )
