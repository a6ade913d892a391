"""The optimizations that every trainer has."""

from functools import partial

from regraft.trainers.spec import Optimization, UserCode
from regraft.upstream.sources import HOOKS

TRLS_HEAD = "add_fused_lm_head()"  # the head that ours replaces, and its settings
_SEES_HEAD = UserCode.AT_HEAD, UserCode.TWICE_DIFFERENTIATING
SEES_PACKING = *_SEES_HEAD, UserCode.IN_LAYERS
SEES_MICRO_BATCHES = *SEES_PACKING, UserCode.ON_GRADIENTS, UserCode.BETWEEN_MICRO_BATCHES

AROUND_LOSS = ("training_step", "compute_loss_context_manager", "_prepare_inputs")
# What decides which micro-batches share a step. Most are transformers', until TRL overrides them.
ORDER = ("_get_train_sampler", "get_train_dataloader", "get_batch_samples", "_get_num_items_in_batch")
LOOP = ("_inner_training_loop", "_run_epoch", "_prepare_input", "compute_loss_context_manager")

# The report's keys.
SHARED_PASSES, SHARED_PROMPTS = "passes shared by micro-batches", "prompts shared by passes"
SPENDING_PASSES = "passes with spare memory"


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


def deferring(
    patch: str, loss: tuple[str, ...] = ("compute_loss",), alone: tuple[str, ...] = ()
) -> tuple[Optimization, Optimization]:
    """In both, the loss sees detached values, and their gradient goes through the model afterwards."""
    both = partial(
        Optimization,
        patch=patch,
        methods=(*AROUND_LOSS, *loss, *ORDER, *LOOP),
        alone=(*alone, HOOKS),
        overrides=(*AROUND_LOSS, *loss),
        voided_by=SEES_MICRO_BATCHES,
    )
    return (
        both(name="sharing a pass between micro-batches", events=(SHARED_PASSES, SHARED_PROMPTS)),
        both(name="using spare memory in an update", events=(SPENDING_PASSES,)),
    )
