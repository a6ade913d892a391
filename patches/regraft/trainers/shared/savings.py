"""The savings that every trainer has."""

from regraft.trainers.spec import Saving, UserCode


def scoring(patch: str, methods: tuple[str, ...], alone: tuple[str, ...] = ()) -> tuple[Saving, Saving]:
    """Both rely on the methods that call the model or read what it returns. Packing needs the head too."""
    methods = (*methods, "add_fused_lm_head()")  # the head that ours stands in for, and its settings
    head = UserCode.AT_HEAD, UserCode.TWICE_DIFFERENTIATING
    layers = *head, UserCode.IN_LAYERS
    return (
        Saving(name="the tiled head", patch=patch, methods=methods, alone=alone, voided_by=head),
        Saving(name="packing", patch=patch, methods=methods, alone=alone, voided_by=layers),
    )
