"""Make a pass run out of memory, on any device."""

import torch

import regraft
from regraft.engine import memory


def running_out(trainer, where, skipped=0):
    """Once, in the second step, in a pass that may use spare memory. It happens in the first layer.

    `where` is "forward", "backward" or "reference". So many passes of that kind go through first.
    """
    left = [skipped]

    def fail(tensor):
        if trainer.state.global_step != 1 or not memory.may_spend(tensor.device):
            return
        left[0] -= 1
        if left[0] == -1:
            raise torch.OutOfMemoryError("out of memory, in a test")

    @regraft.harmless  # which also hides it from the probe and the live check
    def watch(_, __, output):
        if where == "backward" and output.requires_grad:
            output.register_hook(fail)
        elif where == ("forward" if torch.is_grad_enabled() else "reference"):
            fail(output)

    for model in filter(None, (trainer.model, vars(trainer).get("ref_model"))):
        name = next(
            name for name, _ in model.named_modules() if name.endswith("layers.0.post_attention_layernorm")
        )
        model.get_submodule(name).register_forward_hook(watch)
