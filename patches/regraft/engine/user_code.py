"""Find the user's hooks and wrappers on a model, and hide them from trials."""

import functools
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain, filterfalse
from operator import attrgetter, is_not
from typing import Any

from torch import nn
from transformers import GenerationMixin

from regraft.core import authors, state
from regraft.core.changes import overriding
from regraft.engine import habits, models, structure
from regraft.engine.attention import routing

_HOOKS = ("a forward pre-hook", "a forward hook", "a backward pre-hook", "a backward hook")
_GRADIENT_HOOKS = attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")
_GENERATION = tuple(
    name for name, part in vars(GenerationMixin).items() if isinstance(part, types.FunctionType)
)
_LONGEST_CHAIN = 8


class Sight:
    """The first piece of the user's code in each place on a model, as it is now."""

    def __init__(self, model: nn.Module) -> None:
        self._shells = _shells(model)
        self._model: Any = self._shells[-1]
        self._known = known = structure.of(self._model)
        attention = routing.functions(self._model)
        key = Sight, frozenset(authors.declared), tuple(map(routing.code_of, attention))
        inside = known.derived(key, lambda: _inside(self._model, known, attention))
        self._in_layers, self._in_head = inside

    def in_layers(self) -> str | None:
        embeddings = self._known.embeddings  # the structure does not follow their hooks
        return self._in_layers or _first(_on("the input embeddings", embeddings) if embeddings else ())

    def at_head(self) -> str | None:
        everywhere = (f"{found} for all modules" for found in _hooks(structure.GLOBAL_HOOKS))
        # The probe refuses a compiled model, and names the setting.
        shells = (shell for shell in self._shells if type(shell).__name__ != "OptimizedModule")
        on_shells = (_on("the model", shell) for shell in shells)
        stateful = _with_habit(habits.keeps_state, "the model", self._model)
        return self._in_head or _first(everywhere, *on_shells, stateful)

    def on_gradients(self) -> str | None:
        entries = chain.from_iterable(map(dict.values, self._known.weight_tables))
        weights = filter(functools.partial(is_not, None), entries)  # no line of Python for each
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


def forwards(model: nn.Module) -> frozenset[Any]:
    """Those of its layers' classes that no library wrote. What a probe found holds only for these."""
    known = state.part(model, structure.Structure, model)  # a `Sight` has just looked for changes

    def find() -> frozenset[Any]:
        functions = {authors.function_of(type(module).forward) for module in known.modules.values()}
        return frozenset(filterfalse(authors.is_a_librarys, functions))

    return known.derived(forwards, find)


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
                is_wrapped = not all(_is_its_own(code, module) for code in _chain(vars(module)[name]))
                own = getattr(type(module), name, nn.Module.forward)
                if is_wrapped and own is not nn.Module.forward:  # a compiled module's class has none
                    stack.enter_context(overriding(module, name, types.MethodType(own, module)))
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


def _inside(model: Any, known: structure.Structure, attention: list[Any]) -> tuple[str | None, str | None]:
    """In the layers, and in the head. Code that a trial can neither hide nor run counts as the head's."""
    output_layer = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    head = set(output_layer.modules()) if output_layer else set()
    in_layers: list[str] = []
    in_head: list[str] = []
    for place, module in known.modules.items():
        if module is not known.embeddings:
            (in_head if module in head else in_layers).extend(_on(place, module))
        in_head.extend(_with_habit(habits.keeps_state, place, module))
    for function in attention:
        in_layers.extend(_with_habit(habits.reads_mode, "attention", function))
        in_head.extend(_with_habit(habits.keeps_state, "attention", function))
    return _first(in_layers), _first(in_head)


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
    # Behind a device hook lies the module's own forward, with whatever decorates it in its class.
    wrappers = (own.get(name) for name in ("forward", "_old_forward"))
    for code in chain.from_iterable(map(_chain, () if structure.runs_own_forward(module) else wrappers)):
        if authors.is_users(code) and not _is_its_own(code, module):
            yield f"{authors.name(code)}, a wrapper around the forward of {place}"
    yield from _with_habit(habits.reads_mode, place, module)


def _with_habit(has_it: Callable[[Any], str | None], place: str, part: Any) -> Iterator[str]:
    """A module's class and an attention function are parts of the model, and are probed with it."""
    if isinstance(part, nn.Module):
        part = types.MethodType(type(part).forward, part)
    if authors.is_users(part) and (habit := has_it(part)):
        yield f"{authors.name(part)}, which {habit}, as {place}"


def _is_its_own(code: Any, module: nn.Module) -> bool:
    """A library's, or some class's `forward` that runs on this module, as a kernel from the Hub does."""
    parts = authors.peeled(code)
    names = parts[-1].__code__.co_qualname.split(".") if isinstance(parts[-1], types.FunctionType) else []
    is_forward = len(names) > 1 and names[-1] == "forward" and names[-2] != "<locals>"
    owners = (part.__self__ for part in parts if isinstance(part, types.MethodType))
    return authors.is_a_librarys(code) or (is_forward and all(owner is module for owner in owners))


def _chain(code: Any, depth: int = 0) -> Iterator[Any]:
    """A function, and those that it wraps."""
    if not callable(code) or depth > _LONGEST_CHAIN:
        return
    yield code
    parts = authors.peeled(code)
    inner = [getattr(parts[-1], "__wrapped__", None), getattr(parts[-1], "model_forward", None)]
    for function in parts:
        if isinstance(function, types.FunctionType):
            cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
            inner += [cell.cell_contents for name, cell in cells if name.endswith("forward")]
    for part in inner:
        if part not in parts:
            yield from _chain(part, depth + 1)


def _first(*findings: Iterable[str]) -> str | None:
    return next(chain(*findings), None)
