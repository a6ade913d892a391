"""A CPU build cannot make a CUDA storage from Python, which `copy.deepcopy` and `torch.load` need."""

from typing import Any

import torch


def install() -> None:
    make: Any = torch._C.StorageBase.__new__

    def new(cls: type, *contents: Any, **options: Any) -> torch.UntypedStorage:
        device = options.get("device")
        if device is None or torch.device(device).type != "cuda":
            return make(cls, *contents, **options)
        (content,) = contents or (0,)
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            fill: Any = torch.empty if isinstance(content, int) else torch.tensor
            return fill(content, dtype=torch.uint8, device=device).untyped_storage()

    torch.UntypedStorage.__new__ = staticmethod(new)  # type: ignore[method-assign, assignment]
