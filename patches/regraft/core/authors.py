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
    *("accelerate", "bitsandbytes", "compressed_tensors", "deepspeed", "hqq", "liger_kernel", "peft"),
    *("regraft", "torchao", "transformers", "transformers_modules", "trl"),
    *("torch.amp", "torch.distributed", "torch.nn.modules", "torch.nn.parallel", "torch.utils._contextlib"),
)
# Theirs only log.
_OBSERVERS = (
    *("aim", "clearml", "codecarbon", "comet_ml", "dagshub", "dvclive", "mlflow", "neptune", "swanlab"),
    *("tensorboardX", "torch.profiler", "torch.utils.flop_counter", "torch.utils.module_tracker"),
    *("torch.utils.tensorboard", "trackio", "wandb"),
)

# By identity: `functools.wraps` would hand a mark on to a wrapper, and not all objects have a hash.
declared: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def harmless(code: Code) -> Code:
    """Declare that a hook, wrapper, override or callback may see packed and regrouped batches.

    Takes a function, a method, a callback, or a class with all that it defines. Also a decorator.
    """
    kept = code.__func__ if isinstance(code, types.MethodType | staticmethod | classmethod) else code
    try:
        declared[id(kept)] = kept
    except TypeError:
        message = f"regraft.harmless takes a function, a method, a class or a callback, not {code!r}"
        raise TypeError(message) from None
    return code


def function_of(code: Any) -> Any:
    """Under partial application and binding."""
    while isinstance(code, functools.partial | types.MethodType | staticmethod | classmethod):
        code = code.func if isinstance(code, functools.partial) else code.__func__
    return code


def home(code: Any) -> str:
    """Its module. A function's globals tell, which `functools.wraps` does not copy to a wrapper."""
    function = function_of(code)
    return getattr(function, "__globals__", {}).get("__name__") or type(function).__module__


def name(code: Any) -> str:
    function = function_of(code)
    own = function.__code__.co_qualname if hasattr(function, "__code__") else type(function).__qualname__
    return _short(f"{home(function)}.{own}")


def is_a_librarys(code: Any) -> bool:
    return _is_within(home(code), _LIBRARIES)


def is_harmless(code: Any) -> bool:
    function = function_of(code)
    owner = code.__self__ if isinstance(code, types.MethodType) else function
    candidates = code, function, owner, type(owner)
    return any(id(part) in declared for part in candidates) or _is_within(home(function), _OBSERVERS)


def is_users(code: Any) -> bool:
    return not (is_a_librarys(code) or is_harmless(code))


def caller(unless_from: tuple[str, ...]) -> str | None:
    """The user's function that led here, unless a library's function of one of these names comes first."""
    frame = inspect.currentframe()
    while frame is not None:
        module, code = frame.f_globals.get("__name__", ""), frame.f_code
        if _is_within(module, (*_LIBRARIES, *_OBSERVERS, "torch")):
            if code.co_name in unless_from:
                return None
        elif module.partition(".")[0] not in sys.stdlib_module_names:
            is_declared = id(frame.f_locals.get("self")) in declared or code in _declared_code()
            return None if is_declared else _short(f"{module}.{code.co_qualname}")
        frame = frame.f_back
    return None


def _declared_code() -> list[types.CodeType | None]:
    groups = (vars(known).values() if isinstance(known, type) else [known] for known in declared.values())
    return [getattr(function_of(member), "__code__", None) for group in groups for member in group]


def _short(name: str) -> str:
    return name.replace(".<locals>", "").removeprefix("__main__.")


@functools.cache
def _is_within(module: str, packages: tuple[str, ...]) -> bool:
    return any(module == package or module.startswith(f"{package}.") for package in packages)
