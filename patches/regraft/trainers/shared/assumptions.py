"""Decide which of a trainer's optimizations hold at this moment, and say once why one does not."""

import functools
import pkgutil
from collections.abc import Callable
from types import FunctionType

from torch import nn
from transformers import TrainerState
from transformers.trainer_utils import has_length

from regraft.core import authors, notices
from regraft.engine.attention import dispatch
from regraft.engine.model.user_hooks import UserHooks
from regraft.engine.model.wrappers import find_language_model
from regraft.trainers.shared import verdict
from regraft.trainers.spec import Optimization, TrainerSpec, UserCode
from regraft.upstream import releases, sources
from regraft.upstream.trainers import Trainer

_WAY_OUT = (
    "The run stays stock's. If that code does not mind how rows are packed and grouped, "
    "pass it to regraft.harmless()"
)


class Assumptions:
    """Of one call: a callback or an override can add a hook at any time, so none is kept for the next."""

    def __init__(self, spec: TrainerSpec, trainer: Trainer, model: nn.Module) -> None:
        self.spec, self.trainer, self._model = spec, trainer, model
        self._found: dict[UserCode | str, str | None] = {}  # by place, or by the name of a method

    @property
    def run(self) -> TrainerState:
        return self.trainer.state

    def hold(self, optimization: Optimization) -> bool:
        """Ask only where the optimization would be taken: if it is off, the user is told."""
        if not releases.has(optimization.version_range):
            return True
        if not self._is_proven(optimization):
            return False
        culprit = next(iter(self._culprits(optimization)), None)
        if culprit:
            alike = (
                s for s in self.spec.optimizations if s.of_reward_models == optimization.of_reward_models
            )
            self.announce(culprit, [s for s in alike if culprit in self._culprits(s)])
        return culprit is None

    def _is_proven(self, optimization: Optimization) -> bool:
        """On this TRL's source: by a validated release, or by the release trial."""
        found, name = verdict.of(self.trainer), optimization.name
        if isinstance(found, verdict.OnTrial):
            found.asked.add(name)
        if name in found.off:  # the trial has told the user
            notices.note(
                self.spec.name, f"because of the release trial, these optimizations are off: {name}."
            )
            return False
        if name not in found.kept and (difference := self.spec.unvalidated(optimization)):
            notices.note(optimization.patch, f"{name} is off, because {difference}")
            notices.warn(
                self.spec.name, f"{name} is off, because no release trial has exercised it on this TRL"
            )
            return False
        return True

    def announce(self, culprit: str, optimizations: list[Optimization]) -> None:
        names = ", ".join(
            optimization.name for optimization in optimizations if releases.has(optimization.version_range)
        )
        notices.warn(
            self.spec.name, f"because of {culprit}, these optimizations are off: {names}. {_WAY_OUT}"
        )

    def overrides(self, optimization: Optimization) -> list[str]:
        """The user's overrides that turn it off. Unlike hooks, they are the same on every rank."""
        return list(filter(None, map(self._find, _watched(self.spec.target, optimization))))

    def _culprits(self, optimization: Optimization) -> list[str]:
        return [*self.overrides(optimization), *filter(None, map(self._find, optimization.voided_by))]

    def _find(self, place: UserCode | str) -> str | None:
        if place not in self._found:
            self._found[place] = (
                _override(self.spec, self.trainer, place) if isinstance(place, str) else _FINDERS[place](self)
            )
        return self._found[place]

    @functools.cached_property
    def _hooks(self) -> UserHooks:
        attention = dispatch.functions(find_language_model(self._model) or self._model)
        return UserHooks(self._model, attention, tuple(map(dispatch.code_of, attention)))

    def _between_micro_batches(self) -> str | None:
        if not self.trainer.model.training and authors.caller(unless_from=("prediction_step",)) is None:
            return None  # evaluation samples a batch and scores it in that one call
        for callback in self.trainer.callback_handler.callbacks:
            if authors.is_users(event := callback.on_substep_end) and not authors.is_harmless(callback):
                return f"{authors.name(event)}, a callback between micro-batches"
        if authors.is_users(backward := self.trainer.accelerator.backward):
            return f"{authors.name(backward)}, which replaces the accelerator's backward"
        if loop := authors.caller(unless_from=("train",)):
            return f"{loop}, which runs the steps itself"
        return self._cutting_steps_short()

    def _cutting_steps_short(self) -> str | None:
        """A sampler or a loader of the user's matters only if its epochs end in the middle of a step."""
        trainer, names = self.trainer, ["get_batch_samples"]
        loader = trainer.callback_handler.train_dataloader
        if has_length(loader) and len(loader) % trainer.args.gradient_accumulation_steps:
            names += "get_train_dataloader", "_get_train_sampler"
        return next(filter(None, map(self._find, names)), None)

    def _twice_differentiating(self) -> str | None:
        kinds = type(self.trainer).__mro__
        own = (kind for kind in kinds if kind not in _stock_classes(self.spec.target))
        methods = (method for kind in own for method in _asking_for_a_graph(kind))
        return next(
            (f"{authors.name(m)}, which differentiates twice" for m in methods if authors.is_users(m)), None
        )


_FINDERS: dict[UserCode, Callable[[Assumptions], str | None]] = {
    UserCode.IN_LAYERS: lambda now: now._hooks.in_layers(),
    UserCode.AT_HEAD: lambda now: now._hooks.at_head(),
    UserCode.ON_GRADIENTS: lambda now: now._hooks.on_gradients(),
    UserCode.AROUND_GENERATE: lambda now: now._hooks.around_generate(),
    UserCode.BETWEEN_MICRO_BATCHES: Assumptions._between_micro_batches,
    UserCode.TWICE_DIFFERENTIATING: Assumptions._twice_differentiating,
}


@functools.cache
def _watched(target: str, optimization: Optimization) -> list[str]:
    if not optimization.overrides:
        return []
    called = sources.called_methods(target, optimization.overrides, optimization.alone)
    return sorted(called.difference(optimization.alone).union(optimization.overrides))


@functools.cache
def _stock_classes(target: str) -> tuple[type, ...]:
    return pkgutil.resolve_name(target).__mro__


@functools.lru_cache(maxsize=64)
def _asking_for_a_graph(kind: type) -> list[object]:
    """A keyword's name is among a function's constants. `Call` catches in the act what this misses."""
    methods = ((method, authors.function_of(method)) for method in vars(kind).values())
    return [
        method
        for method, function in methods
        if isinstance(function, FunctionType) and "'create_graph'" in repr(function.__code__.co_consts)
    ]


def _override(spec: TrainerSpec, trainer: Trainer, name: str) -> str | None:
    """A subclass's method, one set on the trainer, or one put into TRL's class or into transformers'."""
    stock = _stock_classes(spec.target)
    for owner in (trainer, *type(trainer).__mro__):
        if (method := vars(owner).get(name)) is None:
            continue
        method = method.fget if isinstance(method, property) else method
        if not isinstance(owner, type) and not callable(method):  # an attribute of that name
            return None
        function = authors.function_of(method)
        if owner in stock and authors.home(function) == owner.__module__:
            if "super" not in function.__code__.co_names:  # or the next class's runs too
                return None
        elif not (authors.is_harmless(method) or id(owner) in authors.declared):
            return f"{authors.name(method)}, which overrides {name}"
    return None
