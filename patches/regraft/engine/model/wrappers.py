"""See through what wraps a model and its layers: DDP, PEFT, device hooks and gradient checkpointing."""

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import cast

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from transformers import PreTrainedModel

from regraft.core.changes import Override, overriding_all
from regraft.engine.errors import Unsupported
from regraft.engine.model.protocols import LanguageModel
from regraft.upstream import peft

_REPACKS = "support_avx512bf16_for_cpu"
# Where transformers' layers, and torch's own wrapper, keep the function that checkpoints.
CHECKPOINT_FUNCTIONS = "_gradient_checkpointing_func", "checkpoint_fn"

Checkpoint = Callable[..., object]


def find_language_model(model: nn.Module) -> LanguageModel | None:
    """The transformers model inside DDP, FSDP, DeepSpeed and PEFT wrappers, if there is one."""
    found = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)
    return cast(LanguageModel | None, found)


def unwrap(model: nn.Module) -> LanguageModel:
    """As `find_language_model`, but raises Unsupported if there is none."""
    if (language_model := find_language_model(model)) is None:
        raise Unsupported("the model is not a transformers model")
    return language_model


def outer_modules(model: nn.Module) -> list[nn.Module]:
    """The modules from the outermost wrapper down to the language model."""
    found, innermost = [], find_language_model(model) or model
    for module in model.modules():
        found.append(module)
        if module is innermost:
            break
    return found


def wrapper_names(model: nn.Module) -> set[str]:
    """The class names of `outer_modules`, base classes included."""
    return {cls.__name__ for module in outer_modules(model) for cls in type(module).__mro__}


def without_ddp(model: nn.Module) -> nn.Module:
    """The model for a pass that other ranks may not make: DDP's own forward can broadcast buffers."""
    return model.module if isinstance(model, DistributedDataParallel) else model


def part_with(language_model: nn.Module, name: str) -> nn.Module | None:
    """The part that has this attribute. A model with a head may only pass its calls on to that part."""
    return next((part for part in (*language_model.children(), language_model) if hasattr(part, name)), None)


def forward_name(module: object) -> str:
    """The attribute to override. Accelerate's device hooks take `forward`, and load the weights first."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


def eval_overrides(model: nn.Module) -> list[Override]:
    """Evaluation mode, with nothing that outlasts it.

    On some CPUs bitsandbytes would repack its weights for good, for a kernel that has no gradient.
    """
    modules = list(model.modules())
    repacking = (module for module in modules if _REPACKS in vars(module))
    return [(module, "training", False) for module in modules] + [(m, _REPACKS, False) for m in repacking]


def adapter_state(model: nn.Module) -> str:
    """A value that differs between PEFT's policy and its reference, which are the same object."""
    layer = next(_adapted_layers(model), None)
    return "" if layer is None else repr([getattr(layer, name) for name in peft.SWITCHES])


def adapter_snapshot(model: nn.Module) -> list[Override]:
    """Overrides that switch the adapters back to how they are now."""
    return [(layer, name, getattr(layer, name)) for layer in _adapted_layers(model) for name in peft.SWITCHES]


def _adapted_layers(model: nn.Module) -> Iterator[nn.Module]:
    is_injected = getattr(find_language_model(model), "_hf_peft_config_loaded", False)
    if is_injected or "PeftModel" in wrapper_names(model):
        yield from peft.adapted(model.modules())


def has_checkpoint_wrapper(module: nn.Module) -> bool:
    """Whether torch's own wrapper, rather than transformers, checkpoints a part of this module."""
    return any(type(part).__name__ == "CheckpointWrapper" for part in module.modules())


def is_reentrant(checkpoint: Checkpoint) -> bool:
    return _options(checkpoint).get("use_reentrant") is not False


def stops_early(checkpoint: Checkpoint) -> bool:
    """Whether a recomputation ends at the last tensor that the layer saves. The reentrant kind never does."""
    return not is_reentrant(checkpoint) and bool(_options(checkpoint).get("early_stop", True))


def _options(checkpoint: Checkpoint) -> Mapping[str, object]:
    return getattr(inspect.unwrap(checkpoint), "keywords", {})


def through_recomputation(module: nn.Module, overrides: Mapping[str, list[Override]]) -> list[Override]:
    """Overrides that also hold where checkpointing runs a part again. They are given by that part's name."""
    inner: defaultdict[str, dict[str, list[Override]]] = defaultdict(dict)
    for name in filter(None, overrides):
        child, _, rest = name.partition(".")
        inner[child][rest] = overrides[name]
    found = list(overrides.get("", ()))
    for child, its in inner.items():
        found += through_recomputation(module.get_submodule(child), its)  # checkpoints can be nested
    names = (name for name in CHECKPOINT_FUNCTIONS if name in vars(module))
    return found + [(module, name, checkpoint_with(vars(module)[name], found)) for name in names]


def checkpoint_with(checkpoint: Checkpoint, overrides: list[Override]) -> Checkpoint:
    """A function that checkpoints as the given one does, and runs its part under the overrides each time."""

    def run(part: Checkpoint, *inputs: object, **options: object) -> object:
        with overriding_all(overrides):
            return part(*inputs, **options)

    def wrapped(part: Checkpoint, *inputs: object, **options: object) -> object:
        return checkpoint(functools.partial(run, part), *inputs, **options)

    return functools.update_wrapper(wrapped, checkpoint, assigned=(), updated=())
