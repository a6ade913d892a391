"""Whose code a function is: a training library's, a known observer's, or the user's."""

import functools
import inspect
import sys
import types
import weakref
from typing import Any, TypeVar

Code = TypeVar("Code")

# Their hooks and wrappers make a model run, and do not mind the shape of a batch.
_LIBRARIES = (
    *("accelerate", "bitsandbytes", "compressed_tensors", "deepspeed", "hqq", "kernels", "liger_kernel"),
    *("peft", "regraft", "torchao", "transformers", "transformers_modules", "trl"),
    *("torch.amp", "torch.distributed", "torch.nn.modules", "torch.nn.parallel", "torch.utils._contextlib"),
    *("torch.nn.utils.prune", "torch.nn.utils.weight_norm"),
)
# Theirs only log.
_OBSERVERS = (
    *("aim", "clearml", "codecarbon", "comet_ml", "dagshub", "dvclive", "mlflow", "neptune", "swanlab"),
    *("tensorboardX", "torch.profiler", "torch.utils.flop_counter", "torch.utils.module_tracker"),
    *("torch.utils.tensorboard", "trackio", "wandb"),
)
_KNOWN = *_LIBRARIES, *_OBSERVERS
_DECORATORS = *_KNOWN, "contextlib"  # what theirs wrap can be anybody's
_BOUND = types.MethodType, staticmethod, classmethod

# By identity: `functools.wraps` would hand a mark on to a wrapper, and not all objects have a hash.
declared: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()


def harmless(code: Code) -> Code:
    """Declare that a hook, wrapper, override or callback may see packed and regrouped batches.

    Takes a function, a method, a callback, or a class with all that it defines. Also a decorator.
    """
    kept = code.__func__ if isinstance(code, _BOUND) else code
    try:
        declared[id(kept)] = kept
    except TypeError:
        message = f"regraft.harmless takes a function, a method, a class or a callback, not {code!r}"
        raise TypeError(message) from None
    return code


def wrapper_chain(code: object) -> list[object]:
    """It, and all that lies between it and the function that its author wrote."""
    if isinstance(code, functools.partial):
        return [code, *wrapper_chain(code.func)]
    if isinstance(code, _BOUND):
        return [code, *wrapper_chain(code.__func__)]
    if hasattr(code, "__wrapped__") and _is_decorator(code):
        return [code, *wrapper_chain(code.__wrapped__)]
    return [code]


def function_of(code: object) -> Any:
    """Under partial application, binding, and decorators such as `torch.no_grad()`."""
    return wrapper_chain(code)[-1]


def home(code: object) -> str:
    return _module_of(function_of(code))


def name(code: object) -> str:
    function = function_of(code)
    if hasattr(function, "__code__"):
        return _short(f"{home(function)}.{function.__code__.co_qualname}")
    return _short(f"{home(function)}.{getattr(function, '__name__', type(function).__qualname__)}")


def is_library_code(code: object) -> bool:
    return _is_within(home(code), _LIBRARIES) and not _observes(wrapper_chain(code))


def is_harmless(code: object) -> bool:
    parts = wrapper_chain(code)
    return _is_declared(parts) or (_observes(parts) and _is_within(_module_of(parts[-1]), _KNOWN))


def is_users(code: object) -> bool:
    parts = wrapper_chain(code)
    return not (_is_within(_module_of(parts[-1]), _KNOWN) or _is_declared(parts))


def caller(unless_from: tuple[str, ...]) -> str | None:
    """The user's function that led here, unless a library's function of one of these names comes first."""
    frame = inspect.currentframe()
    while frame is not None:
        module, code = frame.f_globals.get("__name__", ""), frame.f_code
        if _is_within(module, (*_KNOWN, "torch")):
            if code.co_name in unless_from:
                return None
        elif module.partition(".")[0] not in sys.stdlib_module_names:
            is_declared = id(frame.f_locals.get("self")) in declared or code in _declared_code()
            return None if is_declared else _short(f"{module}.{code.co_qualname}")
        frame = frame.f_back
    return None


def _module_of(function: object) -> str:
    """A function's globals tell, which `functools.wraps` does not copy to a wrapper."""
    if isinstance(function, types.BuiltinFunctionType):
        return function.__module__ or "builtins"
    return getattr(function, "__globals__", {}).get("__name__") or type(function).__module__


def _is_decorator(code: object) -> bool:
    """DeepSpeed's hooks are under `torch.compiler.disable`. What `torch.compile` returns is other code."""
    if _is_within(module := _module_of(code), ("torch._dynamo", "torch._compile")):
        return isinstance(code, types.FunctionType) and "disable" in code.__code__.co_qualname.lower()
    return _is_within(module, _DECORATORS)


def _observes(parts: list[object]) -> bool:
    return any(_is_within(_module_of(part), _OBSERVERS) for part in parts)


def _is_declared(parts: list[object]) -> bool:
    """Itself, its object, that object's class, or the class that defines it."""
    if not declared:
        return False
    owner = next((part.__self__ for part in parts if isinstance(part, types.MethodType)), parts[-1])
    candidates = *parts, owner, type(owner)
    return any(id(part) in declared for part in candidates) or any(
        id(kind) in declared and not set(map(id, parts)).isdisjoint(map(id, vars(kind).values()))
        for kind in type(owner).__mro__
    )


def _declared_code() -> list[types.CodeType | None]:
    groups = (vars(known).values() if isinstance(known, type) else [known] for known in declared.values())
    return [getattr(function_of(member), "__code__", None) for group in groups for member in group]


def _short(name: str) -> str:
    return name.replace(".<locals>", "").removeprefix("__main__.")


@functools.cache
def _is_within(module: str, packages: tuple[str, ...]) -> bool:
    return any(module == package or module.startswith(f"{package}.") for package in packages)
