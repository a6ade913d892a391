"""Whether a loaded model gets transformers' Hub kernels here, as a user's model does on a GPU."""

import os
from dataclasses import dataclass

import torch

from regraft.tools.bench.isolation import Failed, guarded
from regraft.trials import Case, gpu
from regraft.trials.models import load_model


@dataclass(frozen=True)
class HubKernels:
    used: bool
    reason: str | None = None  # why not


def choose() -> HubKernels:
    """Fetch them as stock would. If that fails, no later model of this process or its children tries."""
    if not gpu.is_present():
        return HubKernels(False, "they need a GPU")
    try:
        return guarded(_fetch, ())
    except Failed as failure:
        os.environ["USE_HUB_KERNELS"] = "0"
        return HubKernels(False, f"they could not be loaded ({failure})")


def _fetch() -> HubKernels:
    model = load_model(Case("sft", "qwen3", layers=1, hub_kernels=True))
    if not getattr(model, "use_kernels", False):
        return HubKernels(False, "transformers is older than 5.26, or USE_HUB_KERNELS turns them off")
    model.to(gpu.device()).train()
    # transformers keeps a layer's own forward, and says nothing, when the Hub has no build for this torch.
    if not any("forward" in vars(module) for module in model.modules()):
        return HubKernels(False, f"the Hub has no build of them for torch {torch.__version__} on this GPU")
    return HubKernels(True)
