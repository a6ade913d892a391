"""Find the user's hooks and wrappers on a model, and hide them from trials."""

import types
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from operator import attrgetter
from typing import Any

from torch import nn

from regraft.core import authors
from regraft.core.changes import overriding
from regraft.engine import models, structure

_HOOKS = ("a forward pre-hook", "a forward hook", "a backward pre-hook", "a backward hook")
_GRADIENT_HOOKS = attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")
_GENERATION = ("generate", "prepare_inputs_for_generation", "_sample")
_LONGEST_CHAIN = 8


class Sight:
    """The first piece of the user's code in each place on a model, as it is now."""

    def __init__(self, model: nn.Module) -> None:
        self._shells = _shells(model)
        self._model: Any = self._shells[-1]
        self._known = known = structure.of(self._model)
        key = Sight, frozenset(authors.declared)
        self._in_layers, self._in_head = known.derived(key, lambda: _inside(self._model, known))

    def in_layers(self) -> str | None:
        embeddings = self._known.embeddings  # the structure does not follow their hooks
        return self._in_layers or _first(_on("the input embeddings", embeddings) if embeddings else ())

    def at_head(self) -> str | None:
        everywhere = (f"{found} for all modules" for found in _hooks(structure.GLOBAL_HOOKS))
        return self._in_head or _first(everywhere, *(_on("the model", shell) for shell in self._shells))

    def around_steps(self) -> str | None:
        """What a replayed step would leave out. `generate` still calls the hooks of the model itself."""
        everywhere = (f"{found} for all modules" for found in _hooks(structure.GLOBAL_HOOKS))
        return self.in_layers() or self._in_head or _first(everywhere, _around("the model", self._model))

    def on_gradients(self) -> str | None:
        weights = filter(_is_weight, chain.from_iterable(map(dict.values, self._known.weight_tables)))
        tables = filter(None, chain.from_iterable(map(_GRADIENT_HOOKS, weights)))
        hooks = filter(authors.is_users, chain.from_iterable(map(dict.values, tables)))
        return _first(f"{authors.name(hook)}, a gradient hook" for hook in hooks)

    def around_generate(self) -> str | None:
        methods = ((name, getattr(shell, name, None)) for shell in self._shells for name in _GENERATION)
        return _first(
            f"{authors.name(code)}, which replaces the model's {name}"
            for name, method in methods
            for code in filter(authors.is_users, _chain(method))
        )


@contextmanager
def hidden(model: nn.Module) -> Iterator[None]:
    """Inside the block the model runs only its own code and the libraries'. Observers are hidden too.

    A wrapper around the whole model's `forward` stays, for the libraries' own lie under it. Such a model is
    tried only if the user has declared that wrapper harmless.
    """
    shells, modules = _shells(model), list(model.modules())
    tables = [*structure.GLOBAL_HOOKS, *(vars(m)[name] for m in modules for name in structure.HOOK_TABLES)]
    with ExitStack() as stack:
        for table in tables:
            if not all(map(authors.is_a_librarys, table.values())):
                stack.enter_context(_only_libraries(table))
        for module in modules:
            names = _GENERATION if module in shells else (models.forward_name(module),)
            for name in vars(module).keys() & names:
                if not all(map(_is_the_models, _chain(vars(module)[name]))):
                    own = types.MethodType(getattr(type(module), name), module)
                    stack.enter_context(overriding(module, name, own))
        yield


@contextmanager
def _only_libraries(table: dict[int, Any]) -> Iterator[None]:
    before = dict(table)
    for key, hook in before.items():
        if not authors.is_a_librarys(hook):
            del table[key]
    try:
        yield
    finally:
        after = before | table  # in the first order; a library may have added one meanwhile
        table.clear()
        table.update(after)


def _shells(model: nn.Module) -> list[nn.Module]:
    """From the outermost wrapper down to the language model."""
    shells, innermost = [], models.language_model(model) or model
    for module in model.modules():
        shells.append(module)
        if module is innermost:
            break
    return shells


def _inside(model: Any, known: structure.Structure) -> tuple[str | None, str | None]:
    """In the layers, and in the head."""
    output_layer = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    head = set(output_layer.modules()) if output_layer else set()
    layers = (
        _on(name, m) for name, m in known.modules.items() if m not in head and m is not known.embeddings
    )
    return _first(*layers), _first(*(_on(name, m) for name, m in known.modules.items() if m in head))


def _on(place: str, module: nn.Module) -> Iterator[str]:
    for found in _hooks(vars(module)[table] for table in structure.HOOK_TABLES):
        yield f"{found} on {place}"
    yield from _around(place, module)


def _hooks(tables: Iterable[dict[int, Any]]) -> Iterator[str]:
    for kind, table in zip(_HOOKS, tables, strict=True):
        yield from (f"{authors.name(hook)}, {kind}" for hook in filter(authors.is_users, table.values()))


def _around(place: str, module: nn.Module) -> Iterator[str]:
    own = vars(module)
    device_hooks = getattr(own.get("_hf_hook"), "hooks", [own.get("_hf_hook")])
    for hook in filter(None, device_hooks):
        if authors.is_users(hook):
            yield f"{authors.name(hook)}, a hook of accelerate's kind on {place}"
    for code in chain(_chain(own.get("forward")), _chain(own.get("_old_forward"))):
        if authors.is_users(code) and not _is_the_models(code):
            yield f"{authors.name(code)}, a wrapper around the forward of {place}"
    # A module's class is part of the model and is probed with it, but only in evaluation mode.
    forward = type(module).forward
    reads_mode = "training" in getattr(getattr(forward, "__code__", None), "co_names", ())
    if reads_mode and authors.is_users(types.MethodType(forward, module)):
        yield f"{authors.name(forward)}, which acts otherwise in training, as {place}"


def _is_the_models(code: Any) -> bool:
    """A library's, or some class's own `forward`, which is what a kernel from the Hub is."""
    function = authors.function_of(code)
    names = function.__code__.co_qualname.split(".") if isinstance(function, types.FunctionType) else []
    is_forward = len(names) > 1 and names[-1] == "forward" and names[-2] != "<locals>"
    return authors.is_a_librarys(code) or (is_forward and isinstance(code, types.MethodType))


def _chain(code: Any, depth: int = 0) -> Iterator[Any]:
    """A function, and those that it wraps."""
    if not callable(code) or depth > _LONGEST_CHAIN:
        return
    yield code
    function = authors.function_of(code)
    inner = [getattr(function, "__wrapped__", None), getattr(function, "model_forward", None)]
    if isinstance(function, types.FunctionType):
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        inner += [cell.cell_contents for name, cell in cells if name.endswith("forward")]
    for part in inner:
        yield from _chain(part, depth + 1)


def _is_weight(entry: Any) -> bool:
    return entry is not None


def _first(*findings: Iterable[str]) -> str | None:
    return next(chain(*findings), None)
