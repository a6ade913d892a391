"""See that anything has changed that a module's Python reads, without a line of Python for each module."""

from itertools import chain, filterfalse
from operator import attrgetter

from torch import Tensor, nn

from regraft.engine.model.protocols import LanguageModel
from regraft.engine.model.structure import GLOBAL_HOOKS, HOOK_TABLES, Snapshot, is_container
from regraft.engine.model.wrappers import CHECKPOINT_FUNCTIONS

_UNREAD = vars(nn.Module()).keys() - set(HOOK_TABLES)
_REQUIRES_GRAD, _CHILDREN = attrgetter("requires_grad"), attrgetter("_modules")


class Settings:
    """The attributes of a model's layers and configs, and where their weights lie, but not their values."""

    def __init__(self, model: LanguageModel) -> None:
        # The embeddings get a new hook whenever checkpointing is turned on.
        left_out = {model, *model.get_input_embeddings().modules()}
        self.modules = modules = [module for module in model.base_model.modules() if module not in left_out]
        attributes = list(map(vars, filterfalse(is_container, modules)))
        configs = {id(own["config"]): own["config"] for own in attributes if own.get("config") is not None}
        inner = [
            value
            for own in attributes
            for name, value in own.items()
            if name not in _UNREAD and (isinstance(value, dict) or (type(value) is list and not value))
        ]
        # Each time that checkpointing is turned on, as after a rollout, its function is a new object.
        self._checkpointed = [
            own for own in attributes if "gradient_checkpointing" in own or _has_function(own)
        ]
        apart = set(map(id, self._checkpointed))
        tables: list = [*(own for own in attributes if id(own) not in apart), *inner, *GLOBAL_HOOKS]
        tables += [getattr(config, "__dict__", {}) for config in configs.values()]
        held = [table for module in modules for table in (module._parameters, module._buffers)]
        tables += [*(module._modules for module in modules), *filterfalse(None, held)]
        self._snapshot = Snapshot(tables, [], list(set(map(type, filterfalse(is_container, modules)))))
        # These are read by identity, since `==` takes a new scalar for the old one that it equals.
        self._tensor_tables: list[dict] = list(filter(None, held))
        self._tensors = [x for table in self._tensor_tables for x in table.values() if x is not None]
        self._containers = list(filter(is_container, modules))
        self._seen = self._read()

    def is_current(self) -> bool:
        try:
            return self._snapshot.is_current() and self._read() == self._seen
        except (RuntimeError, ValueError):  # a tensor or an array was replaced, and their `==` is no bool
            return False

    def _read(self) -> list[list]:
        return [
            list(map(id, chain.from_iterable(map(dict.values, self._tensor_tables)))),
            list(map(id, map(_CHILDREN, self._containers))),
            list(map(Tensor.data_ptr, self._tensors)),
            list(map(_REQUIRES_GRAD, self._tensors)),
            [{**own, CHECKPOINT_FUNCTIONS[0]: None} for own in self._checkpointed],
        ]


def _has_function(attributes: dict[str, object]) -> bool:
    return CHECKPOINT_FUNCTIONS[0] in attributes
