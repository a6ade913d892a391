"""torch's recursive methods, from a model's list of modules. Only for models that regraft has scored."""

from collections.abc import Iterable, Iterator
from itertools import chain, repeat
from operator import attrgetter
from typing import Any

from torch import nn

from regraft.core import notices, state
from regraft.core.changes import overriding_all
from regraft.engine import models, structure

PATCH = "walks"


def train(model: nn.Module) -> None:
    """The model's own `train` runs, and those of its wrappers. It stops at each part that needs none."""
    inner = models.language_model(model)
    if inner is None or not state.knows(inner):
        model.train()
        return
    known = structure.tree(inner)
    parts = known.derived(_Part, lambda: [part for child in inner.children() for part in _parts(child)])
    with overriding_all([(part.top, "train", part.train) for part in parts if part.is_plain()]):
        model.train()


def named_modules(model: nn.Module) -> Iterable[tuple[str, nn.Module]]:
    if not state.knows(model) or _has_its_own(model, "named_modules"):
        return model.named_modules()
    return chain([("", model)], structure.tree(model).modules.items())


def named_parameters(model: nn.Module) -> Iterator[tuple[str, Any]]:
    if not state.knows(model) or _has_its_own(model, "named_modules", "named_parameters"):
        yield from model.named_parameters()
        return
    notices.count(PATCH, "weights listed without a walk")
    seen = {id(None)}  # a tied weight goes by its first name
    for place, module in named_modules(model):
        for name, weight in module._parameters.items():
            if id(weight) not in seen:
                seen.add(id(weight))
                yield f"{place}.{name}" if place else name, weight


class _Part:
    """A module with all that is under it."""

    def __init__(self, top: nn.Module) -> None:
        self.top = top
        self._modules = list(top.modules())  # a compiled one has no `training` among its attributes
        self._attributes = list(map(vars, self._modules))
        self._classes = {type(module) for module in self._modules}

    def is_plain(self) -> bool:
        """Whether `train` does nothing here but set flags."""
        by_instance = map(dict.__contains__, self._attributes, repeat("train"))
        return all(cls.train is nn.Module.train for cls in self._classes) and not any(by_instance)

    def train(self, mode: bool = True) -> nn.Module:
        if mode is True and all(map(attrgetter("training"), self._modules)):
            notices.count(PATCH, "parts that trained already")
            return self.top
        return nn.Module.train(self.top, mode)


def _parts(module: nn.Module) -> list[_Part]:
    """The largest plain ones."""
    part = _Part(module)
    return [part] if part.is_plain() else [inner for child in module.children() for inner in _parts(child)]


def _has_its_own(model: nn.Module, *methods: str) -> bool:
    return any(
        name in vars(model) or getattr(type(model), name) is not vars(nn.Module)[name] for name in methods
    )
