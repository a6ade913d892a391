"""Find the user's hooks and wrappers on a model, and hide them from the probe."""

import dis
import functools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain, filterfalse
from operator import attrgetter, is_not
from types import CodeType, FunctionType, MethodType

from torch import nn
from transformers import GenerationMixin

from regraft.core import authors, state
from regraft.core.changes import overriding
from regraft.engine.model import structure
from regraft.engine.model.wrappers import forward_name, outer_modules

_HOOKS = ("a forward pre-hook", "a forward hook", "a backward pre-hook", "a backward hook")
_GRADIENT_HOOKS = attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")
_GENERATION = tuple(name for name, part in vars(GenerationMixin).items() if isinstance(part, FunctionType))
_LONGEST_CHAIN = 8


class UserHooks:
    """Describes the first piece of the user's code in each place on a model, as it is now."""

    def __init__(self, model: nn.Module, attention: Sequence[object], attention_key: Hashable) -> None:
        """`attention` are the functions through which the model attends; the key changes with their code."""
        self._outer = outer_modules(model)
        self._structure = structure.of(self._outer[-1])
        key = UserHooks, frozenset(authors.declared), attention_key
        self._in_layers, self._in_head = self._structure.derived(key, lambda: self._inside(attention))

    def in_layers(self) -> str | None:
        """Code that sees hidden states."""
        embeddings = self._structure.embeddings  # the structure does not follow their hooks
        return self._in_layers or _first(_on("the input embeddings", embeddings) if embeddings else ())

    def at_head(self) -> str | None:
        """Code that sees logits, or that the probe can neither hide nor run."""
        everywhere = (f"{found} for all modules" for found in _hooks(structure.GLOBAL_HOOKS))
        # The probe refuses a compiled model, and names the setting.
        outer = (_on("the model", part) for part in self._outer if type(part).__name__ != "OptimizedModule")
        return self._in_head or _first(everywhere, *outer, _stateful("the model", self._outer[-1]))

    def on_gradients(self) -> str | None:
        """A hook on a weight."""
        entries = chain.from_iterable(map(dict.values, self._structure.weight_tables))
        weights = filter(functools.partial(is_not, None), entries)  # no line of Python for each
        tables = filter(None, chain.from_iterable(map(_GRADIENT_HOOKS, weights)))
        hooks = filter(authors.is_users, chain.from_iterable(map(dict.values, tables)))
        return _first(f"{authors.name(hook)}, a gradient hook" for hook in hooks)

    def around_generate(self) -> str | None:
        """A replacement for `generate` or for one of its helpers."""
        methods = ((name, getattr(part, name, None)) for part in self._outer for name in _GENERATION)
        return _first(
            f"{authors.name(code)}, which replaces the model's {name}"
            for name, method in methods
            for code in filter(authors.is_users, _with_wrapped(method))
        )

    def _inside(self, attention: Sequence[object]) -> tuple[str | None, str | None]:
        output_layer = getattr(self._outer[-1], "get_output_embeddings", lambda: None)()
        head = set(output_layer.modules()) if output_layer else set()
        in_layers: list[str] = []
        in_head: list[str] = []
        for place, module in self._structure.modules.items():
            if module is not self._structure.embeddings:
                (in_head if module in head else in_layers).extend(_on(place, module))
            in_head.extend(_stateful(place, module))
        for function in attention:
            in_head.extend(_stateful("attention", function))
        return _first(in_layers), _first(in_head)


def custom_forwards(model: nn.Module) -> frozenset[object]:
    """The `forward` of each layer class that no library wrote. What a probe found holds only for these."""
    known = state.part(model, structure.Structure, model)  # `UserHooks` has just looked for changes

    def find() -> frozenset[object]:
        functions = {authors.function_of(type(module).forward) for module in known.modules.values()}
        return frozenset(filterfalse(authors.is_library_code, functions))

    return known.derived(custom_forwards, find)


@contextmanager
def hidden(model: nn.Module, modules: Sequence[nn.Module]) -> Iterator[None]:
    """Inside the block the model runs only its own code and the libraries'. Observers are hidden too.

    A wrapper around the whole model's `forward` stays, for the libraries' own lie under it. Such a model is
    probed only if the user has declared that wrapper harmless.
    """
    outer = outer_modules(model)
    with ExitStack() as stack:
        for table in structure.filled_hook_tables(modules):
            if not all(map(authors.is_library_code, table.values())):
                stack.enter_context(_only_libraries(table))
        for module in (m for m in modules if m in outer or "forward" in vars(m)):
            for name in vars(module).keys() & (_GENERATION if module in outer else (forward_name(module),)):
                is_wrapped = not all(_is_its_own(code, module) for code in _with_wrapped(vars(module)[name]))
                own = getattr(type(module), name, nn.Module.forward)
                if is_wrapped and own is not nn.Module.forward:  # a compiled module's class has none
                    stack.enter_context(overriding(module, name, MethodType(own, module)))
        yield


@contextmanager
def _only_libraries(table: dict[int, object]) -> Iterator[None]:
    before = dict(table)
    for key, hook in before.items():
        if not authors.is_library_code(hook):
            del table[key]
    try:
        yield
    finally:
        after = before | table  # in the first order; a library may have added one meanwhile
        table.clear()
        table.update(after)


def _on(place: str, module: nn.Module) -> Iterator[str]:
    own = vars(module)
    for found in _hooks(own[table] for table in structure.HOOK_TABLES):
        yield f"{found} on {place}"
    for hook in filter(None, getattr(own.get("_hf_hook"), "hooks", [own.get("_hf_hook")])):
        if authors.is_users(hook):
            yield f"{authors.name(hook)}, a hook of accelerate's kind on {place}"
    # Behind a device hook lies the module's own forward, with whatever decorates it in its class.
    for name in () if structure.runs_own_forward(module) else ("forward", "_old_forward"):
        for code in _with_wrapped(own.get(name)):
            if authors.is_users(code) and not _is_its_own(code, module):
                yield f"{authors.name(code)}, a wrapper around the forward of {place}"


def _hooks(tables: Iterable[dict[int, object]]) -> Iterator[str]:
    for kind, table in zip(_HOOKS, tables, strict=True):
        yield from (f"{authors.name(hook)}, {kind}" for hook in filter(authors.is_users, table.values()))


def _is_its_own(code: object, module: nn.Module) -> bool:
    """A library's, or some class's `forward` that runs on this module, as a kernel from the Hub does."""
    parts = authors.wrapper_chain(code)
    names = parts[-1].__code__.co_qualname.split(".") if isinstance(parts[-1], FunctionType) else []
    is_forward = len(names) > 1 and names[-1] == "forward" and names[-2] != "<locals>"
    owners = (part.__self__ for part in parts if isinstance(part, MethodType))
    return authors.is_library_code(code) or (is_forward and all(owner is module for owner in owners))


def _with_wrapped(code: object, depth: int = 0) -> Iterator[object]:
    """A function, and those that it wraps."""
    if not callable(code) or depth > _LONGEST_CHAIN:
        return
    yield code
    parts = authors.wrapper_chain(code)
    inner = [getattr(parts[-1], "__wrapped__", None), getattr(parts[-1], "model_forward", None)]
    for function in parts:
        if isinstance(function, FunctionType):
            cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
            inner += [cell.cell_contents for name, cell in cells if name.endswith("forward")]
    for part in inner:
        if part not in parts:
            yield from _with_wrapped(part, depth + 1)


def _first(*findings: Iterable[str]) -> str | None:
    return next(chain(*findings), None)


def _stateful(place: str, part: object) -> Iterator[str]:
    """A user's layer or attention function that no check may run, told from its bytecode."""
    if isinstance(part, nn.Module):
        part = MethodType(type(part).forward, part)
    if authors.is_users(part) and any(map(_keeps_state, _user_bytecode(part))):
        yield f"{authors.name(part)}, which keeps state, as {place}"


def _user_bytecode(code: object) -> Iterator[CodeType]:
    """A function's own, and that of the user's methods that it names, in its class or a base class."""
    classes = type(code.__self__).__mro__ if isinstance(code, MethodType) else ()
    waiting, seen = [code], set()
    while waiting:
        function = authors.function_of(waiting.pop())
        if isinstance(function, FunctionType) and function not in seen and authors.is_users(function):
            seen.add(function)
            yield function.__code__
            waiting += [vars(kind).get(name) for kind in classes for name in function.__code__.co_names]
            waiting.append(getattr(function, "__wrapped__", None))


@functools.lru_cache(maxsize=256)
def _keeps_state(code: CodeType) -> bool:
    """It would remember the probe, and other code could read what it keeps of a packed pass."""
    steps = list(dis.get_instructions(code))
    outlives_call = [step.opname in ("LOAD_ATTR", "LOAD_GLOBAL", "LOAD_DEREF") for step in steps]
    for at, step in enumerate(steps):
        appends = step.argval == "append" and step.opname.startswith("LOAD_") and outlives_call[at - 1]
        sets_item = step.opname == "STORE_SUBSCR" and any(outlives_call[at - 3 : at - 1])
        if appends or sets_item or step.opname in ("STORE_ATTR", "STORE_GLOBAL"):
            return True
    return False
