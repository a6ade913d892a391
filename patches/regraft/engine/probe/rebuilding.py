"""Some models replace their own layers in a forward pass, as BigBird does for good at its first short batch.

A probe must not set that off. The run would go on with other layers than stock's, and without the random
numbers that stock draws to build them.
"""

from torch import nn

_SETTINGS = (str, bool, int, float)


class Original:
    """A model's layers and their settings as they are now."""

    def __init__(self, model: nn.Module) -> None:
        self._children = [(module, dict(module._modules)) for module in model.modules()]
        self._settings = [
            {name: value for name, value in vars(module).items() if type(value) in _SETTINGS}
            for module, _ in self._children
        ]

    def restore(self) -> bool:
        """Whether a layer had been replaced."""
        if all(module._modules == children for module, children in self._children):
            return False
        for (module, children), settings in zip(self._children, self._settings, strict=True):
            module._modules.clear()
            module._modules.update(children)
            vars(module).update(settings)
        return True
