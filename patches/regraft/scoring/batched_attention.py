"""Packed attention in a number of operations that does not grow with the rows: the form for a GPU."""

import torch
from torch import Tensor

from regraft import notices
from regraft.scoring import masks
from regraft.scoring.gpu import attention_trial, selfcheck, varlen
from regraft.scoring.gpu.attention_trial import Attend, Form
from regraft.scoring.gpu.blocks import Blocks
from regraft.scoring.gpu.buckets import Buckets
from regraft.scoring.packing import Layout
from regraft.scoring.routing import Backend

_WAYS_OUT: dict[Form, str] = {
    Buckets: "attention runs on padded segments",
    varlen.WholeRows: "attention runs on padded rows",
}


class Batched:
    """Index tensors go to the device once for each pass; after that, no layer waits for the host."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._prepared: dict[tuple[Form, torch.device], Attend] = {}

    def __call__(
        self,
        backend: Backend,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        window: int | None,
        only_reads: bool,
    ) -> Tensor:
        form = _choose(backend, query, key, value, window is not None)
        if (form, query.device) not in self._prepared:
            self._prepared[form, query.device] = form(self._layout, query.device)
        return self._prepared[form, query.device](backend, query, key, value, window)


def _choose(backend: Backend, query: Tensor, key: Tensor, value: Tensor, windowed: bool) -> Form:
    form: Form
    way_out: Form = Buckets
    if "flash" in backend.name:  # transformers' own test, which covers kernels from the Hub
        kernel, form, way_out = f"variable-length {backend.name}", varlen.OwnFlash, varlen.WholeRows
    elif backend.name == "flex_attention" and backend.options.get("position_bias") is None:
        kernel, form = "block-sparse flex attention", Blocks
    elif reason := varlen.obstacle_to_torch_flash(backend, key, value):
        notices.note(selfcheck.TOPIC, f"{_WAYS_OUT[Buckets]}, because {reason}")
        return Buckets
    else:
        kernel, form = "torch's variable-length flash attention", varlen.TorchFlash
    states = query, key, value
    # Reentrant checkpointing has no gradients in its first pass and must choose the same in its second.
    gradients = backend.module.training or any(x.requires_grad for x in states)
    heads = tuple((x.shape[1], x.shape[3], x.dtype) for x in states)
    variant = (
        query.device,
        masks.compute_dtype(value),
        heads,
        windowed,
        gradients,
        backend.options.get("softcap"),
    )

    def trial() -> None:
        attention_trial.run(form, backend, states, windowed, gradients)

    return form if selfcheck.holds(kernel, _WAYS_OUT[way_out], variant, trial) else way_out
