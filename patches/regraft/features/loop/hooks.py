"""What `train`, `parameters`, `zero_grad` and `num_parameters` would do, from a list of the modules."""

import sys
from collections.abc import Callable, Iterable
from itertools import chain, compress, repeat
from operator import attrgetter, contains, or_

from torch import Tensor, nn

from regraft.core import authors, state
from regraft.engine.model.structure import Snapshot
from regraft.features import kinds
from regraft.upstream.trainers import Trainer

_OF_THE_MODEL = "parameters", "named_parameters", "zero_grad"
_TRAINING = attrgetter("training")  # a compiled module keeps it on the one that it wraps


class _Listing:
    """A model's modules. It does not refer to the model itself, which is its key."""

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        self.submodules = modules[1:]
        self.attributes = [vars(module) for module in modules[1:]]
        self.snapshot = Snapshot([module._modules for module in modules], [], [])
        self._tables = [module._parameters for module in modules]
        classes, own = {type(x) for x in modules}, set(chain.from_iterable(map(vars, modules)))
        # Another `train` may do more than set a flag, and may mean to do it before each micro-batch.
        self.sets_only_flags = "train" not in own and all(authors.is_library_code(x.train) for x in classes)
        self.is_plain = (
            all(kind.named_modules is nn.Module.named_modules for kind in classes)
            and all(getattr(type(model), name) is getattr(nn.Module, name) for name in _OF_THE_MODEL)
            and not own.intersection(_OF_THE_MODEL)
        )
        self.has_trained = False
        self.counted: tuple[list[int], int] | None = None  # the weights' sizes, and `num_parameters` then

    def weights(self) -> list[Tensor]:
        """In the order of `parameters()`."""
        found = list(chain.from_iterable(map(dict.values, filter(None, self._tables))))
        by_identity = dict(zip(map(id, found), found, strict=True))
        by_identity.pop(id(None), None)
        return list(by_identity.values())  # type: ignore[arg-type]


class _Searched(_Listing):
    """For code outside the training loop, which may list a model before the user has finished with it."""


def _listing(trainer: Trainer, model: nn.Module) -> _Listing | None:
    return _current(model, _Listing) if kinds.of_trainer(trainer) else None


def _current(model: nn.Module, kind: type[_Listing]) -> _Listing | None:
    if not state.part(model, kind, model).snapshot.is_current():
        state.drop(model, kind)
    listing = state.part(model, kind, model)
    return listing if listing.is_plain else None


def train(trainer: Trainer, model: nn.Module) -> None:
    listing = _listing(trainer, model)
    if listing and listing.has_trained and model.training and all(map(_TRAINING, listing.submodules)):
        return
    model.train()
    if listing:
        listing.has_trained = listing.sets_only_flags


def parameters(trainer: Trainer, model: nn.Module) -> Iterable[Tensor]:
    return listing.weights() if (listing := _listing(trainer, model)) else model.parameters()


def zero_grad(trainer: Trainer, model: nn.Module) -> None:
    if (listing := _listing(trainer, model)) is None:
        return model.zero_grad()
    for weight in listing.weights():
        weight.grad = None


def count(trainer: Trainer, model: nn.Module, num_parameters: Callable[[], int]) -> int:
    if (listing := _listing(trainer, model)) is None:
        return num_parameters()
    sizes = list(map(Tensor.numel, listing.weights()))
    if listing.counted is None or listing.counted[0] != sizes:
        listing.counted = sizes, num_parameters()
    return listing.counted[1]


def instances(model: nn.Module, kind: type) -> Iterable[nn.Module]:
    """`modules()`, for a loop that passes over all but the instances of a class."""
    if (listing := _current(model, _Searched)) is None:
        return model.modules()
    return [model, *compress(listing.submodules, map(isinstance, listing.submodules, repeat(kind)))]


def owners(model: nn.Module, name: str) -> Iterable[nn.Module]:
    """`modules()`, for a loop that passes over those that lack an attribute."""
    if (listing := _current(model, _Searched)) is None:
        return model.modules()
    classes: list[type[nn.Module]] = list(map(type, listing.submodules))
    may_have = {x for x in set(classes) if hasattr(x, name) or x.__getattr__ is not nn.Module.__getattr__}
    found = map(or_, map(may_have.__contains__, classes), map(contains, listing.attributes, repeat(name)))
    return [model, *compress(listing.submodules, found)]


def is_imported(package: str) -> bool:
    return sys.modules.get(package) is not None
