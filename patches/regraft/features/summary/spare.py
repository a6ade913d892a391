"""The first line's sentence on what spare memory has bought."""

from collections.abc import Iterator

import torch

from regraft.core import notices
from regraft.engine import memory
from regraft.engine.device import memory_usage
from regraft.engine.scoring import headroom, replayed
from regraft.features.summary.ledger import Totals
from regraft.trainers import TrainerSpec
from regraft.trainers.shared import joining


def is_possible(spec: TrainerSpec, device: torch.device) -> bool:
    """Whether the run's second step may spend any. The first one never does."""
    return spec.spare_memory is not None and memory.share(device) > 0 and memory_usage(device) is not None


def sentence(spec: TrainerSpec, device: torch.device, step: Totals) -> str:
    """`step` has the counts of the second step."""
    if bought := list(_bought(spec, step)):
        size = memory.most_spent(device)
        amount = f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.0f} MiB"
        return f"Spare memory ({amount}): {'; '.join(bought)}."
    notes = [note for topic in (headroom.TOPIC, spec.name) for note in list(notices.notes[topic])]
    reasons = (note.partition("no spare memory, because ")[2] for note in notes)
    reason = next(filter(None, reasons), "it would buy nothing here, or there is too little")
    return f"No spare memory is used, because {reason}."


def _bought(spec: TrainerSpec, step: Totals) -> Iterator[str]:
    passes, layers = step.of(spec.name), step.of(headroom.TOPIC)
    if passes[joining.SPENDING_PASSES] and (shared := passes[joining.SHARED_PASSES]):
        yield f"{passes[joining.MICRO_BATCHES] / shared:.3g} micro-batches share a pass"
    if kept := layers[headroom.KEPT]:
        share = kept / (kept + layers[headroom.RECOMPUTED])
        yield "no layer is recomputed" if share == 1 else f"{share:.0%} fewer layers are recomputed"
    if layers[replayed.REPLAYS]:
        yield "the layers are replayed as CUDA graphs"
